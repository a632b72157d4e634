"""Turns a batch of documents into tokens, roles and index entries.

This is the part of tokenising that runs on other threads, so it changes nothing but its batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError, RecordError
from ..reading.files import DataFile
from .cache.index import INDEX
from .chat.encoder import ChatEncoder
from .chat.replies import Reply
from .corpus import Role
from .documents import DocumentReader
from .images.expansion import SPELLED_IMAGE, Expander
from .images.store import LoadedImage

# These bound memory: an encoding takes about a hundred bytes a token, and a kilobyte a document.
_BATCH_BYTES = 1 << 21
_BATCH_DOCUMENTS = 8192
_BATCH_IMAGE_BYTES = 1 << 25

# Cached because a `ChatEncoder` copies the tokenizer, which is slower than tokenising a small set.
_chat_encoder = lru_cache(maxsize=1)(ChatEncoder)


@dataclass
class DocumentBatch:
    texts: list[str] = field(default_factory=list)
    replies: list[Sequence[Reply]] = field(default_factory=list)
    facts: list[tuple[int, int, int, int]] = field(default_factory=list)  # bytes, line, file, group
    keys: list[int] = field(default_factory=list)
    images: list[list[LoadedImage]] = field(default_factory=list)
    size: int = 0
    image_bytes: int = 0

    @property
    def fullness(self) -> float:
        sizes = self.size / _BATCH_BYTES, self.image_bytes / _BATCH_IMAGE_BYTES
        return max(*sizes, len(self.texts) / _BATCH_DOCUMENTS)


class EncodedBatch(NamedTuple):
    ids: NDArray[Any]
    roles: NDArray[np.uint8]
    entries: NDArray[np.void]
    images: list[list[LoadedImage]]


class BatchEncoder:
    def __init__(self, reader: DocumentReader, files: Sequence[DataFile]) -> None:
        """`files` are those that a batch's `facts` number."""
        self._reader, self._source, self._tokenizer = reader, reader.source, reader.tokenizer
        self._files, self._processor = files, self._tokenizer.image_processor
        self.dtype = np.dtype("<u2" if self._tokenizer.vocab_size <= 1 << 16 else "<u4")
        self.chat = _chat_encoder(self._tokenizer) if reader.is_chat else None

    def encode(self, batch: DocumentBatch) -> EncodedBatch:
        index = np.zeros(len(batch.texts), INDEX)
        index["utf8_bytes"], index["line"], index["file"], index["group"] = np.array(batch.facts).T
        index["key"] = np.array(batch.keys, np.uint64)
        if self.chat is None:
            ids, lengths = self._tokenizer.encode(batch.texts, bool(self._source.special_tokens))
            if self._source.special_tokens:
                ids, lengths = self._without_ends(ids, lengths, index)
            roles = np.empty(0, np.uint8)
            index["targets"] = np.add(lengths, 1)
        else:
            self._expand_images(batch)
            add_ends = self._reader.template is None
            ids, lengths, roles = self.chat.encode(batch.texts, batch.replies, add_ends=add_ends)
            so_far = np.concatenate([[0], np.cumsum(roles != Role.CONTEXT)])
            index["targets"] = np.diff(so_far[np.cumsum(lengths)], prepend=0)
        index["length"], index["start"] = lengths, np.cumsum(lengths) - lengths
        self._refuse_spelled_images(batch, ids, index["start"])
        return EncodedBatch(ids.astype(self.dtype), roles, index, batch.images)

    def _expand_images(self, batch: DocumentBatch) -> None:
        if not (self._processor and any(batch.images)):
            return
        expander = Expander(self._tokenizer, self._processor)
        for k, images in enumerate(batch.images):
            try:
                if contents := [image.content for image in images]:
                    expanded = expander.expand(batch.texts[k], batch.replies[k], contents)
                    batch.texts[k], batch.replies[k] = expanded
            except RecordError as error:
                raise self._located(batch, k, str(error)) from None

    def _refuse_spelled_images(
        self, batch: DocumentBatch, ids: NDArray[Any], starts: NDArray[Any]
    ) -> None:
        """The model would look for pixels at such a token."""
        if self._processor and self._processor.image_id is not None:
            places = np.flatnonzero(ids == self._processor.image_id)
            for k in np.unique(starts.searchsorted(places, "right") - 1).tolist():
                if not batch.images[k]:
                    raise self._located(batch, k, SPELLED_IMAGE)

    def _located(self, batch: DocumentBatch, k: int, problem: str) -> DataError:
        _, line, file, _ = batch.facts[k]
        return DataError(f"{self._files[file].path}:{line}: {problem}")

    def _without_ends(
        self, ids: NDArray[np.uint32], lengths: list[int], index: NDArray[np.void]
    ) -> tuple[NDArray[np.uint32], list[int]]:
        """Removes a BOS and an EOS spelled at a text's ends, since every document gets both."""
        kept, sizes = np.ones(len(ids), bool), np.array(lengths)
        stops = np.cumsum(sizes)
        ends = ((self._tokenizer.bos_id, stops - sizes), (self._tokenizer.eos_id, stops - 1))
        for token, places in ends:
            found = np.flatnonzero(sizes > 0)
            found = found[ids[places[found]] == token]
            kept[places[found]] = False
            sizes[found] -= 1
            index["utf8_bytes"][found] -= len(self._tokenizer.decode([token]).encode())
        return ids[kept], sizes.tolist()
