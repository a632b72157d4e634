"""Indexes the documents in pre-tokenised files. The tokens are read in place, never cached.

A file is gone through a piece at a time, so it may be larger than memory.
"""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from .cache.entry import Summary
from .cache.folder import reading, stamp
from .cache.index import INDEX, IndexWriter
from .shards import Draft
from .store import Ints
from .tokenizer import Tokenizer

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_HEADER = 1024
_CHUNK = 1 << 18
_BASE = np.uint64(0x9E3779B97F4A7C15)  # odd, so that it has an inverse
_NEGATIVE = 1 << 63  # stands for a negative id, which is outside every vocabulary

Documents = Iterator[tuple[Ints, Ints]]  # where some documents start and stop, in order


class _FileArray(NamedTuple):
    path: Path
    dtype: np.dtype[Any]
    offset: int  # in bytes
    size: int

    def read(self, start: int, stop: int) -> NDArray[Any]:
        wanted = max(min(stop, self.size) - start, 0) * self.dtype.itemsize
        with reading(self.path), self.path.open("rb") as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if len(data := file.read(wanted)) < wanted:
                raise DataError(f"{self.path} changed while it was read; wait until it is complete")
        return np.frombuffer(data, self.dtype)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, NDArray[Any]]]:
        stop = self.size if stop is None else stop
        return ((at, self.read(at, min(at + _CHUNK, stop))) for at in range(start, stop, _CHUNK))

    def at(self, places: Ints) -> Ints:
        """Returns the values at these places, which must be in rising order."""
        found = np.empty(len(places), np.int64)
        for start, chunk in self.chunks(places[0], places[-1] + 1) if len(places) else ():
            here = slice(*places.searchsorted([start, start + len(chunk)]))
            found[here] = chunk[places[here] - start]
        return found


def index_token_files(drafts: Iterable[Draft], dtype: str | None, tokenizer: Tokenizer) -> None:
    """Writes the index of each draft's file.

    Each document is indexed without any BOS or EOS that it was stored with, so that it has exactly
    one of each once `Corpus.tokens` has added them.
    """
    for draft in drafts:
        (file,) = draft.files
        if file.format == "megatron":
            tokens, documents = _megatron(file.path, tokenizer)
        else:
            tokens = _raw(file.path, dtype)
            documents = _between_separators(tokens, tokenizer)
        summary = Summary(tokens=tokens.size, dtype=tokens.dtype.str, header=tokens.offset)
        for _, chunk in tokens.chunks():
            highest = _NEGATIVE if chunk.min() < 0 else int(chunk.max())
            summary.highest_id = max(summary.highest_id, highest)

        writer, first = IndexWriter(draft.folder, summary), 1
        powers = np.cumprod(np.full(min(_CHUNK, tokens.size), _BASE), dtype=np.uint64)
        for starts, stops in documents:
            index = np.zeros(len(starts), INDEX)
            index["start"], index["length"] = starts, stops - starts
            index["targets"] = stops - starts + 1
            index["line"], first = first + np.arange(len(starts)), first + len(starts)
            if len(empty := index["line"][stops == starts]):
                summary.skipped += len(empty)
                summary.first_skipped = summary.first_skipped or (0, int(empty[0]))
            if len(index := index[stops > starts]):
                index["key"] = _keys(tokens, starts[stops > starts], stops[stops > starts], powers)
                writer.add(index)
        writer.close()
        draft.finish(summary)


def _keys(
    tokens: _FileArray, starts: Ints, stops: Ints, powers: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    """Hashes each document's ids as a polynomial modulo 2**64, whatever the file's dtype.

    Unlike a hash from `hashlib`, this can be computed for all of a chunk's documents at once.
    """
    keys = (stops - starts).astype(np.uint64)
    terms = np.zeros(len(powers) + 1, np.uint64)  # `reduceat` needs an element at the last edge
    for at, chunk in tokens.chunks(int(starts[0]), int(stops[-1])):
        size = len(chunk)
        terms[:size] = chunk
        terms[:size] *= powers[:size]
        here = slice(stops.searchsorted(at, "right"), starts.searchsorted(at + size))
        edges = np.clip(np.column_stack([starts[here], stops[here]]) - at, 0, size)
        sums = np.add.reduceat(terms[: size + 1], edges.ravel())[::2]
        # Count the exponents from each document's start. A negative one wraps to the inverse.
        keys[here] += sums * _BASE ** (at - starts[here]).astype(np.uint64)
    return keys


def _megatron(path: Path, tokenizer: Tokenizer) -> tuple[_FileArray, Documents]:
    index_path = path.with_suffix(".idx")
    header = _head(index_path, _MEGATRON_HEADER.size)
    magic, version, code, sequences, boundaries = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise DataError(f"{index_path} is not a Megatron index of version 1; write it again")
    if code not in _MEGATRON_DTYPES:
        raise DataError(f"{index_path} describes values that are not integers, so not token ids")
    if stamp(index_path)[0] < len(header) + 12 * sequences + 8 * boundaries:
        raise DataError(f"{index_path} is cut short; copy or write it again")

    dtype = np.dtype(_MEGATRON_DTYPES[code])
    lengths = _FileArray(index_path, np.dtype("<i4"), len(header), sequences)
    pointers = _FileArray(index_path, np.dtype("<i8"), len(header) + 4 * sequences, sequences)
    firsts = _FileArray(index_path, np.dtype("<i8"), len(header) + 12 * sequences, boundaries)
    damaged = DataError(f"{index_path} is damaged: its offsets do not add up; write it again")
    total = last = 0
    for (_, some), (_, offsets) in zip(lengths.chunks(), pointers.chunks(), strict=True):
        ends = total + np.cumsum(some, dtype=np.int64)
        if (some < 0).any() or (offsets != (ends - some) * dtype.itemsize).any():
            raise damaged
        total = int(ends[-1])
    for at, some in firsts.chunks():
        if (some < np.r_[last, some[:-1]]).any() or some[-1] > sequences or (not at and some[0]):
            raise damaged
        last = int(some[-1])
    if (size := stamp(path)[0]) != total * dtype.itemsize:
        raise DataError(
            f"{path} has {size:,} bytes, but its .idx describes {total * dtype.itemsize:,}; "
            "copy or write the pair again"
        )
    if not boundaries or last != sequences:
        raise DataError(
            f"{index_path}: its last sequences belong to no document; write it again, "
            "calling end_document() after each"
        )
    tokens = _FileArray(path, dtype, 0, total)

    def documents() -> Documents:
        for at in range(0, boundaries - 1, _CHUNK):
            some = firsts.read(at, at + _CHUNK + 1)
            places = np.full(len(some), total)
            places[some < sequences] = pointers.at(some[some < sequences]) // dtype.itemsize
            starts, stops = places[:-1].copy(), places[1:].copy()
            has_tokens = stops > starts
            starts[has_tokens] += tokens.at(starts[has_tokens]) == tokenizer.bos_id
            has_tokens = stops > starts
            stops[has_tokens] -= tokens.at(stops[has_tokens] - 1) == tokenizer.eos_id
            yield starts, stops

    return tokens, documents()


def _head(path: Path, size: int) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(size).ljust(size, b"\0")


def _raw(path: Path, stated: str | None) -> _FileArray:
    head, size = _head(path, 12), stamp(path)[0]
    magic, version, count = struct.unpack("<3i", head)
    if head.startswith(b"\x93NUMPY"):
        dtype, offset, count = _npy_header(path)
        if size != offset + count * dtype.itemsize:
            raise DataError(
                f"{path} does not hold just the {count:,} tokens in its header; write it again, "
                "as one array"
            )
    elif (magic, version) in _LLMC_DTYPES:
        dtype, offset = np.dtype(_LLMC_DTYPES[magic, version]), _LLMC_HEADER
        if count < 0 or size != offset + count * dtype.itemsize:
            raise DataError(
                f"{path} does not hold the {count:,} tokens in its header; copy it again"
            )
    elif stated:
        dtype, offset = np.dtype(stated).newbyteorder("<"), 0
    else:
        raise DataError(
            f"{path} has no header, and no .idx beside it; set dtype to the type of its token "
            "ids, such as uint16"
        )
    if stated and dtype.name != stated:
        raise DataError(f"{path} says that it holds {dtype.name}, not {stated}; remove dtype")
    if (size - offset) % dtype.itemsize:
        raise DataError(
            f"{path} has {size:,} bytes, not a whole number of {dtype.name} ids; check dtype, "
            "and that the file is whole"
        )
    tokens = _FileArray(path, dtype, offset, (size - offset) // dtype.itemsize)
    # Ids read with too narrow a dtype all look valid, so the vocabulary check cannot catch this.
    sample = tokens.read(0, 4096)
    if not offset and len(sample) >= 64 and sample[1::2].max() <= 3 < np.median(sample[::2]):
        raise DataError(f"{path}: every other id is 0 or nearly; set dtype wider than {stated}")
    return tokens


def _npy_header(path: Path) -> tuple[np.dtype[Any], int, int]:
    try:
        array = np.load(path, mmap_mode="r")
    except Exception as error:  # a malformed header is parsed as Python, and can raise any kind
        cause = f"{str(error) or type(error).__name__:.200}"
        raise DataError(f"{path} is not a whole .npy array ({cause}); write it again") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise DataError(
            f"{path} holds {array.dtype} of shape {array.shape}; save one flat array of token ids"
        )
    return array.dtype, array.offset, len(array)


def _between_separators(tokens: _FileArray, tokenizer: Tokenizer) -> Documents:
    """Splits at every BOS and EOS.

    A file may have an EOS after each document, a BOS before it, or both.
    """
    bos, eos, start = tokenizer.bos_id, tokenizer.eos_id, 0
    for at, chunk in tokens.chunks():
        if len(cuts := np.flatnonzero((chunk == bos) | (chunk == eos))):
            stops = at + cuts
            starts, start = np.r_[start, stops[:-1] + 1], int(stops[-1]) + 1
            is_document = stops > starts
            if bos != eos:  # Otherwise an empty document looks just like an EOS and the next BOS.
                is_document |= (chunk[cuts] == eos) & (stops > 0)
            yield starts[is_document], stops[is_document]
    if start < tokens.size:
        yield np.array([start]), np.array([tokens.size])
