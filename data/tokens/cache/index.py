"""Stores an entry's index in under 16 bytes a document, and reads any part of it back.

Documents are kept in blocks of 128, so that one can be found without reading the others. Each
column of a block is written as all its values' first bytes, then all their second bytes, and so on.
Most of those runs are zeros, which compress to nothing. A document's `key` does not compress, and
takes 8 of the bytes.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .entry import CacheEntry, Summary

# One for each document. `start` and `length` locate it among the stored tokens. `key` is a hash of
# its text or messages, whatever the tokenizer, or in a token file of its ids.
INDEX = np.dtype(
    [(name, "<i8") for name in ("start", "length", "targets", "utf8_bytes", "line")]
    + [("file", "<i4"), ("group", "<i4"), ("key", "<u8")]
)
Entries = NDArray[np.void]

BLOCK = 128
_BLOCKS, _ENDS = "index.bin", "index_ends.bin"
_COLUMNS = 7  # and then the keys
_BLOCK_BYTES = (_COLUMNS + 1) * 8 * BLOCK


class IndexWriter:
    """Appends documents to the index in `folder`, and counts them in `summary`."""

    def __init__(self, folder: Path, summary: Summary) -> None:
        self._folder, self._summary = folder, summary
        self._held, self._size = np.empty(0, INDEX), 0
        (folder / _ENDS).write_bytes(bytes(8))

    def add(self, entries: Entries) -> None:
        self._summary.documents += len(entries)
        self._summary.targets += int(entries["targets"].sum())
        held = np.concatenate([self._held, entries])
        whole = len(held) - len(held) % BLOCK
        self._write(held[:whole])
        self._held = held[whole:].copy()

    def close(self) -> None:
        padding = np.zeros(-len(self._held) % BLOCK, INDEX)
        if len(padding):  # so that its differences are 0, and not negative
            last = self._held[-1]
            padding["start"], padding["line"] = last["start"] + last["length"], last["line"]
        self._write(np.concatenate([self._held, padding]))

    def _write(self, entries: Entries) -> None:
        blocks, codec = entries.reshape(-1, BLOCK), pa.Codec("zstd", 1)
        length = blocks["length"]
        # Each is stored as its difference from the usual value.
        columns = [
            np.diff(blocks["start"] + length, prepend=0) - length,
            length,
            length + 1 - blocks["targets"],
            blocks["utf8_bytes"],
            np.diff(blocks["line"], prepend=0),
            blocks["file"],
            blocks["group"],
        ]
        values = np.stack(columns, axis=1).astype("<i8")
        planes = np.ascontiguousarray(values[..., None].view("u1").swapaxes(2, 3))
        # The keys get a frame of their own, or their random bytes would spoil the others' codes.
        packed = [
            codec.compress(block, asbytes=True) + codec.compress(keys, asbytes=True)
            for block, keys in zip(planes, np.ascontiguousarray(blocks["key"]), strict=True)
        ]
        ends = self._size + np.cumsum([len(block) for block in packed], dtype="<i8")
        with (self._folder / _BLOCKS).open("ab") as file:
            self._size += file.write(b"".join(packed))
        with (self._folder / _ENDS).open("ab") as file:
            file.write(ends.tobytes())


def read_blocks(entry: CacheEntry, numbers: Sequence[int]) -> list[memoryview]:
    """Returns these blocks, still compressed. `numbers` must rise."""
    breaks = [k for k in range(1, len(numbers)) if numbers[k] != numbers[k - 1] + 1]
    runs = [(numbers[a], numbers[b - 1] + 1) for a, b in pairwise([0, *breaks, len(numbers)])]
    ends = entry.file(_ENDS).read((8 * first, 8 * stop + 8) for first, stop in runs)
    spans = [(int.from_bytes(e[:8], "little"), int.from_bytes(e[-8:], "little")) for e in ends]
    return entry.file(_BLOCKS).read(spans)


def decode(packed: Sequence[memoryview], count: int, rows: NDArray[np.int64]) -> Entries:
    """Returns these `rows` of `count` blocks. Row `BLOCK` is the first of the second block."""
    raw = pa.Codec("zstd").decompress(b"".join(packed), count * _BLOCK_BYTES)
    blocks = np.frombuffer(raw, "u1").reshape(count, _COLUMNS + 1, 8, BLOCK)
    in_use = np.bitwise_or.reduce(blocks.view("u8"), axis=0).any(axis=2)

    def column(number: int) -> NDArray[np.int64]:
        values = np.zeros((count, BLOCK, 8), "u1")
        for byte in np.flatnonzero(in_use[number]):
            values[..., byte] = blocks[:, number, byte]
        return values.view("<i8")[..., 0]

    entries, length = np.empty(len(rows), INDEX), column(1)
    entries["length"] = length.take(rows)
    entries["start"] = (column(0) + length).cumsum(axis=1).take(rows) - entries["length"]
    entries["targets"] = entries["length"] + 1 - column(2).take(rows)
    entries["utf8_bytes"] = column(3).take(rows)
    entries["line"] = column(4).cumsum(axis=1).take(rows)
    entries["file"], entries["group"] = column(5).take(rows), column(6).take(rows)
    entries["key"] = blocks[:, -1].reshape(count, -1).view("<u8")[rows // BLOCK, rows % BLOCK]
    return entries
