"""Lines up two corpora that hold the same source under two tokenizers."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .corpus import Corpus, Ints, Role, key_of
from .tokenizer import Tokenizer

_TOKENS_AT_ONCE = 1 << 20
_DOCUMENTS_DECODED = 200


class TokenAgreement(IntEnum):
    """Which tokens two corpora have in common, in every document."""

    NONE = 0
    TEXT = 1  # the targets in the text, but not the closing ones
    TARGETS = 2  # all the targets, though a BOS or a prompt may differ


class _Tokens(NamedTuple):
    documents: Ints
    ids: Ints
    roles: NDArray[Any]


def keys_among(keys: NDArray[np.uint64], others: NDArray[np.uint64]) -> NDArray[np.bool_]:
    # Sorted, because the lookup table of older NumPy versions overflows on 64-bit hashes.
    return np.isin(keys, others, kind="sort")


def with_keys(corpus: Corpus, keys: NDArray[np.uint64]) -> Ints:
    """Returns the documents that have one of these keys, in a corpus of any size."""
    found = [documents[keys_among(entries["key"], keys)] for documents, entries in corpus.chunks()]
    return np.concatenate(found)


def shared_documents(a: Corpus, b: Corpus) -> tuple[Ints, Ints]:
    """Returns the indices in `a` and in `b` of the documents that both have, in the same order.

    A tokenizer skips a document that gives it no tokens, so an index alone does not identify one.
    Two chat templates may keep different parts of a reply, and such a document is not shared.
    """
    here = np.flatnonzero(keys_among(a.index["key"], b.index["key"]))
    there = np.flatnonzero(keys_among(b.index["key"], a.index["key"]))
    same_text = a.utf8_bytes[here] == b.utf8_bytes[there]
    return here[same_text], there[same_text]


def token_agreement(a: Corpus, b: Corpus) -> TokenAgreement:
    """Compares two corpora that have the same documents in the same order."""
    level = TokenAgreement.TARGETS
    for documents in () if a.fingerprint == b.fingerprint else _chunks(a):
        ours, theirs = _tokens(a, documents), _tokens(b, documents)
        if not _same(ours, theirs, ours.roles == Role.TEXT, theirs.roles == Role.TEXT):
            return TokenAgreement.NONE
        if not _same(ours, theirs, ours.roles != Role.CONTEXT, theirs.roles != Role.CONTEXT):
            level = TokenAgreement.TEXT
    return level


def text_targets(corpus: Corpus) -> Ints:
    """Returns how many of each document's targets are in its text."""
    if not corpus.is_chat:
        return corpus.targets - 1
    counts = np.zeros(len(corpus), np.int64)
    for documents in _chunks(corpus):
        tokens = _tokens(corpus, documents)
        np.add.at(counts, tokens.documents[tokens.roles == Role.TEXT], 1)
    return counts


def disputed_ids(a: Tokenizer, b: Tokenizer, count: int) -> NDArray[np.bool_]:
    """Marks those of the first `count` ids that are not the same token in both vocabularies."""
    disputed = np.zeros(count, bool)
    disputed[[i for _, i in a.vocabulary().items() ^ b.vocabulary().items() if i < count]] = True
    return disputed


def first_marked_id(corpus: Corpus, marked: NDArray[np.bool_]) -> int | None:
    """Returns the first id in the documents' text for which `marked` is true, if there is one."""
    for documents in _chunks(corpus) if marked.any() else ():
        tokens = _tokens(corpus, documents)
        if len(found := tokens.ids[marked[tokens.ids] & (tokens.roles == Role.TEXT)]):
            return int(found[0])
    return None


def altered_documents(corpus: Corpus) -> tuple[int, int]:
    """Decodes a sample of plain documents. Returns how many are not their text, and of how many.

    A tokenizer that lower-cases, or drops what it does not know, leaves its model less to predict.
    """
    tokenizer = corpus.tokenizer
    sample = range(0, len(corpus), -(-len(corpus) // _DOCUMENTS_DECODED))
    bos, eos = (tokenizer.decode([i]) for i in (tokenizer.bos_id, tokenizer.eos_id))
    altered = 0
    for i in sample:
        text = tokenizer.decode(corpus.document(i)[1:-1])
        # Many tokenizers put a space before the text, and their decoders may take one off. With
        # `special_tokens`, a BOS or EOS that the text spelled is not among the stored tokens.
        starts = (text, f" {text}", text.removeprefix(" "), bos + text)
        spellings = (start + end for start in starts for end in ("", eos))
        altered += int(corpus.index["key"][i]) not in map(key_of, spellings)
    return altered, len(sample)


def _chunks(corpus: Corpus) -> Iterator[Ints]:
    """Yields runs of documents that are small enough to read at once."""
    chunk = np.cumsum(corpus.pairs) // _TOKENS_AT_ONCE
    yield from np.split(np.arange(len(corpus)), np.flatnonzero(np.diff(chunk)) + 1)


def _tokens(corpus: Corpus, documents: Ints) -> _Tokens:
    """Reads every token of `documents`, special ones included, with its document and role."""
    whole = corpus.whole(documents)
    return _Tokens(
        np.repeat(documents, whole.counts + 1), corpus.tokens(whole), corpus.roles(whole)
    )


def _same(a: _Tokens, b: _Tokens, in_a: NDArray[np.bool_], in_b: NDArray[np.bool_]) -> bool:
    return all(np.array_equal(x[in_a], y[in_b]) for x, y in zip(a, b, strict=True))
