"""Tokenises rendered conversations, and gives each token its `Role` from its character offsets."""

import json
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ..corpus import Role
from ..tokenizer import Tokenizer
from .replies import Reply
from .template import SPECIAL


class ChatEncoder:
    """A copy of a tokenizer that recognises a special token only with `SPECIAL` in front of it.

    So a conversation is tokenised in one piece, as at inference, yet a message that happens to
    spell a special token stays ordinary text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # A post-processor may trim the offsets of tokens that begin with a space.
        definition = json.loads(tokenizer.definition) | {"post_processor": None}
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True

        added = self._backend.get_added_tokens_decoder()
        specials = {i: token for i, token in sorted(added.items()) if token.special}
        self._backend.add_tokens(
            [
                tokenizers.AddedToken(
                    SPECIAL + t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
                )
                for t in specials.values()
            ]
        )
        self._real_ids = np.arange(tokenizer.vocab_size + len(specials), dtype=np.uint32)
        for i, token in specials.items():
            self._real_ids[self._backend.token_to_id(SPECIAL + token.content)] = i
        self._markers = {tokenizer.eos_id, *(i for i, t in added.items() if t.content.strip())}

    def encode(
        self, texts: Sequence[str], replies: Sequence[Sequence[Reply]], *, add_ends: bool
    ) -> tuple[NDArray[np.uint32], list[int], NDArray[np.uint8]]:
        """Returns all the ids concatenated, each conversation's length, and each token's `Role`.

        `add_ends` puts BOS and EOS around each text, which a template would do itself.
        """
        all_ids, all_roles = [], []
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        for spans, encoding in zip(replies, encodings, strict=True):
            ids = self._real_ids[np.array(encoding.ids, np.int64)]
            offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64)
            starts, stops = offsets[::2], offsets[1::2]
            roles = np.zeros(len(ids), np.uint8)
            for opened, start, stop, closed in spans:
                if opened < start:
                    roles[(stops > opened) & (starts < start)] = Role.OPENING
                if stop < closed:
                    roles[(stops > stop) & (starts < closed)] = Role.CLOSING
                if start < stop:
                    roles[(stops > start) & (starts < stop)] = Role.TEXT
            if add_ends:
                ids = np.r_[self._tokenizer.bos_id, ids, self._tokenizer.eos_id].astype(np.uint32)
                last = Role.CLOSING if spans else Role.CONTEXT
                roles = np.r_[Role.CONTEXT, roles, last].astype(np.uint8)
            roles[:1] = Role.CONTEXT  # Nothing predicts the first token.
            all_ids.append(ids)
            all_roles.append(roles)
        return np.concatenate(all_ids), [len(ids) for ids in all_ids], np.concatenate(all_roles)

    def markers_of(self, ids: NDArray[Any], roles: NDArray[np.uint8]) -> tuple[set[int], set[int]]:
        """Returns the added tokens that end replies, and those that occur inside replies."""
        closing = roles == Role.CLOSING
        is_last = closing & ~np.r_[closing[1:], False]
        last, inner = (
            self._markers.intersection(np.unique(ids[which]).tolist())
            for which in (is_last, (roles != Role.CONTEXT) & ~is_last)
        )
        return last, inner
