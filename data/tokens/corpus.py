"""Defines `Corpus`: a source's documents as tokens, addressed by document and offset."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .images.store import ImageStore
from .mapped_file import MappedFile
from .tokenizer import Tokenizer

Ints = NDArray[np.int64]

# The index has one entry per document. `start` and `length` locate it in its file of stored tokens.
# `key` is a hash of its text or messages, whatever the tokenizer, or in a token file of its ids.
INDEX = np.dtype(
    [(name, "<i8") for name in ("start", "length", "targets", "utf8_bytes", "line")]
    + [("file", "<i4"), ("group", "<i4"), ("key", "<u8")]
)
_EXCERPT = 200


def key_of(content: str) -> int:
    """Returns a document's `key`."""
    digest = hashlib.sha256(content.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8], "little")


class Role(IntEnum):
    """How the loss treats a token of a conversation."""

    CONTEXT = 0  # not a target
    CLOSING = 1  # a target that ends a reply's turn
    TEXT = 2  # a target in a reply's text
    OPENING = 3  # a target that the template puts before the text, such as empty reasoning


@dataclass(frozen=True, eq=False)
class Corpus:
    """The tokenised documents of one source, read from memory-mapped files.

    A plain document is indexed without its BOS and EOS, and `read` adds them. A conversation is
    stored with all its special tokens.
    """

    label: str
    tokenizer: Tokenizer
    index: NDArray[np.void] = field(repr=False)
    files: Sequence[str]
    shards: Sequence[MappedFile]  # the tokens: one shard for all of `files`, or one for each
    roles: MappedFile | None  # for conversations: a `Role` for every token
    groups: Sequence[str]  # the values of `split_by`
    content: str | None  # a digest of the stored tokens and roles, where it is known already
    chat_template: str | None = None  # the template that rendered the conversations
    stop_ids: Sequence[int] = ()  # the special tokens that end their replies
    images: ImageStore | None = None  # those of the whole source, of which this may be a part

    def __len__(self) -> int:
        return len(self.index)

    @property
    def is_chat(self) -> bool:
        return self.roles is not None

    @property
    def has_images(self) -> bool:
        return self.images is not None and bool(self.image_counts.any())

    @cached_property
    def image_counts(self) -> Ints:
        if self.images is None:
            return np.zeros(len(self), np.int64)
        return self.images.counts(self.index["start"])

    @cached_property
    def image_tokens(self) -> Ints:
        """How many of each document's tokens stand for images."""
        counts = np.zeros(len(self), np.int64)
        if self.images is not None:
            stored, image_id = self.shards[0].array, self.images.processor.image_id
            for i in np.flatnonzero(self.image_counts).tolist():
                start, length = self.index["start"][i], self.index["length"][i]
                counts[i] = np.count_nonzero(stored[start : start + length] == image_id)
        return counts

    def image_digests(self, i: int) -> bytes:
        """Returns the hashes of the content of document i's images."""
        return self.images.digests(self.index["start"][i]) if self.images else b""

    def image_repeats(self, i: int) -> NDArray[np.bool_]:
        """Marks the image tokens of document i that follow another, which are no use to show."""
        repeats = np.zeros(self.pairs[i] + 1, bool)
        if self.images is not None:
            is_image = self.document(i) == self.images.processor.image_id
            repeats[1:] = is_image[1:] & is_image[:-1]
        return repeats

    @cached_property
    def pairs(self) -> Ints:
        """The number of input and target pairs in each document, including masked ones."""
        return np.asarray(self.index["length"] + (-1 if self.is_chat else 1), np.int64)

    @cached_property
    def targets(self) -> Ints:
        return np.array(self.index["targets"], np.int64)

    @cached_property
    def utf8_bytes(self) -> Ints:
        return np.array(self.index["utf8_bytes"], np.int64)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256((self.tokenizer.fingerprint + self._content()).encode())
        digest.update(self.pairs.tobytes())
        digest.update(self.utf8_bytes.tobytes())
        if self.images and self.has_images:
            digest.update(self.images.processor.fingerprint.encode())
        return digest.hexdigest()

    def origins(self, documents: NDArray[Any]) -> tuple[list[str | None], list[int | None]]:
        """Returns each document's file, and its 1-based line or record number in that file."""
        entries = self.index[np.asarray(documents, np.int64)]
        return [self.files[i] for i in entries["file"].tolist()], entries["line"].tolist()

    def excerpt(self, i: int) -> str:
        first, stop = (0, self.pairs[i] + 1) if self.is_chat else (1, self.pairs[i])
        offsets = np.arange(first, min(stop, 4 * _EXCERPT + 1))  # a character has 4 bytes at most
        if self.images is not None:
            offsets = np.flatnonzero(~self.image_repeats(i))[: len(offsets)]
        return self.tokenizer.decode(self.read(np.full(len(offsets), i), offsets))[:_EXCERPT]

    def split(self) -> dict[str, "Corpus"]:
        """Returns one corpus for each value of the `split_by` field, in sorted order."""
        order = np.argsort(self.index["group"], kind="stable")
        sizes = np.bincount(self.index["group"], minlength=len(self.groups))
        members = dict(zip(self.groups, np.split(order, np.cumsum(sizes)[:-1]), strict=False))
        return {
            value: replace(
                self, label=f"{self.label}/{value}", index=self.index[part], groups=(), content=None
            )
            for value, part in sorted(members.items())
            if len(part)
        }

    def subset(self, documents: Ints, label: str) -> "Corpus":
        """Returns a corpus of these documents alone."""
        chosen = hashlib.sha256(np.asarray(documents, "<i8").tobytes()).hexdigest()
        content = self._content() + chosen
        return replace(self, label=label, index=self.index[documents], content=content)

    def document(self, i: int) -> Ints:
        """Returns all the tokens of document i, including the special ones."""
        offsets = np.arange(self.pairs[i] + 1)
        return self.read(np.full(len(offsets), i), offsets)

    def read(self, documents: Ints, offsets: Ints) -> Ints:
        """Returns the token at `offsets[k]` in `documents[k]`, for every k.

        In a plain document, offset 0 is the BOS.
        """
        starts = self.index["start"][documents]
        if self.is_chat:
            return self._stored(documents, starts + offsets)
        lengths = self.index["length"][documents]
        tokens = self._stored(documents, starts + np.minimum(np.maximum(offsets, 1), lengths) - 1)
        tokens[offsets == 0] = self.tokenizer.bos_id
        tokens[offsets > lengths] = self.tokenizer.eos_id
        return tokens

    def _stored(self, documents: Ints, places: Ints) -> Ints:
        if len(self.shards) == 1:
            return self.shards[0].array[places].astype(np.int64)
        files = self.index["file"][documents]
        tokens = np.empty(len(places), np.int64)
        for file in np.unique(files):
            here = files == file
            tokens[here] = self.shards[file].array[places[here]]
        return tokens

    def _content(self) -> str:
        if self.content is not None:
            return self.content
        # This corpus came from `split`. Hash only its own tokens, so that an edit to one domain
        # does not change the fingerprints of the others.
        tokens, roles = hashlib.sha256(), hashlib.sha256()
        for start, length in self.index[["start", "length"]].tolist():
            tokens.update(self.shards[0].array[start : start + length].data)
            if self.roles is not None:
                roles.update(self.roles.array[start : start + length].data)
            if self.images is not None:
                tokens.update(self.images.digests(start))
        return tokens.hexdigest() + roles.hexdigest()
