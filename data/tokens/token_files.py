"""Indexes the documents in pre-tokenised files. The tokens are read in place, never cached."""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from ..reading.files import DataFile
from .cache import Summary
from .corpus import INDEX, Ints
from .mapped_file import MappedFile
from .tokenizer import Tokenizer

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_HEADER = 1024
_CHUNK = 1 << 18
_BASE = np.uint64(0x9E3779B97F4A7C15)  # odd, so that it has an inverse


def write_index(
    folder: Path, files: Sequence[DataFile], dtype: str | None, tokenizer: Tokenizer
) -> Summary:
    """Writes the index of the documents in `files` to `folder`, and returns the entry's summary.

    Each document is indexed without any BOS or EOS that it was stored with, so that it has exactly
    one of each once `Corpus.read` has added them.
    """
    summary = Summary()
    with (folder / "index.bin").open("wb") as out:
        for number, file in enumerate(files):
            if file.format == "megatron":
                shard, starts, stops = _megatron(file.path, tokenizer)
            else:
                shard = _raw(file.path, dtype)
                starts, stops = _between_separators(shard.array, tokenizer)
            highest = int(_unsigned(shard.array).max(initial=0))
            summary.highest_id = max(summary.highest_id, highest)
            summary.dtypes.append(shard.dtype.str)
            summary.offsets.append(shard.offset)

            index = np.zeros(len(starts), INDEX)
            index["start"], index["length"] = starts, stops - starts
            index["targets"] = stops - starts + 1
            index["file"], index["line"] = number, np.arange(1, len(starts) + 1)
            index["key"] = _keys(shard.array, starts, stops)
            empty = np.flatnonzero(stops == starts)
            if len(empty):
                summary.skipped += len(empty)
                summary.first_skipped = summary.first_skipped or (number, int(empty[0]) + 1)
            out.write(index[stops > starts].tobytes())
    return summary


def first_id_outside(tokens: NDArray[Any], vocab_size: int) -> int | None:
    """Returns the index of the first id that is outside the vocabulary, or None if none is."""
    for start, chunk in _chunks(tokens):
        if len(bad := np.flatnonzero((chunk < 0) | (chunk >= vocab_size))):
            return start + int(bad[0])
    return None


def _keys(tokens: NDArray[Any], starts: Ints, stops: Ints) -> NDArray[np.uint64]:
    """Hashes each document's ids as a polynomial modulo 2**64, whatever the file's dtype.

    Unlike a hash from `hashlib`, this can be computed for all of a chunk's documents at once.
    """
    keys = (stops - starts).astype(np.uint64)
    powers = np.cumprod(np.full(min(_CHUNK, len(tokens)), _BASE))
    terms = np.zeros(len(powers) + 1, np.uint64)  # `reduceat` needs an element at the last edge
    for at, chunk in _chunks(tokens):
        size = len(chunk)
        terms[:size] = chunk
        terms[:size] *= powers[:size]
        here = slice(stops.searchsorted(at, "right"), starts.searchsorted(at + size))
        edges = np.clip(np.column_stack([starts[here], stops[here]]) - at, 0, size)
        sums = np.add.reduceat(terms, edges.ravel())[::2]
        # Count the exponents from each document's start. A negative one wraps to the inverse.
        keys[here] += sums * _BASE ** (at - starts[here]).astype(np.uint64)
    return keys


def _unsigned(tokens: NDArray[Any]) -> NDArray[Any]:
    """Views ids as unsigned, so that a single maximum reveals negative ids as well as high ones."""
    return tokens.view(tokens.dtype.str.replace("i", "u"))


def _chunks(tokens: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    return ((start, tokens[start : start + _CHUNK]) for start in range(0, len(tokens), _CHUNK))


def _megatron(path: Path, tokenizer: Tokenizer) -> tuple[MappedFile, Ints, Ints]:
    index_path = path.with_suffix(".idx")
    raw = MappedFile(index_path, np.dtype("u1")).array
    header = raw[: _MEGATRON_HEADER.size].tobytes().ljust(_MEGATRON_HEADER.size)
    magic, version, code, sequences, boundaries = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise DataError(f"{index_path} is not a Megatron index of version 1; write it again")
    if code not in _MEGATRON_DTYPES:
        raise DataError(f"{index_path} describes values that are not integers, so not token ids")
    if len(raw) < len(header) + 12 * sequences + 8 * boundaries:
        raise DataError(f"{index_path} is cut short; copy or write it again")

    dtype = np.dtype(_MEGATRON_DTYPES[code])
    lengths = np.frombuffer(raw, "<i4", sequences, len(header))
    pointers = np.frombuffer(raw, "<i8", sequences, len(header) + 4 * sequences)
    firsts = np.frombuffer(raw, "<i8", boundaries, len(header) + 12 * sequences)
    places = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if (
        (lengths < 0).any()
        or (pointers != places[:-1] * dtype.itemsize).any()
        or (np.diff(firsts, prepend=0, append=sequences) < 0).any()
        or (boundaries and firsts[0] != 0)
    ):
        raise DataError(f"{index_path} is damaged: its offsets do not add up; write it again")
    if (size := path.stat().st_size) != places[-1] * dtype.itemsize:
        raise DataError(
            f"{path} has {size:,} bytes, but its .idx describes {places[-1] * dtype.itemsize:,}; "
            "copy or write the pair again"
        )
    if not boundaries or firsts[-1] != sequences:
        raise DataError(
            f"{index_path}: its last sequences belong to no document; write it again, "
            "calling end_document() after each"
        )

    shard = MappedFile(path.absolute(), dtype)
    starts, stops = places[firsts[:-1]], places[firsts[1:]]
    some = stops > starts
    starts[some] += shard.array[starts[some]] == tokenizer.bos_id
    some = stops > starts
    stops[some] -= shard.array[stops[some] - 1] == tokenizer.eos_id
    return shard, starts, stops


def _raw(path: Path, stated: str | None) -> MappedFile:
    with path.open("rb") as file:
        head = file.read(12).ljust(12, b"\0")
    magic, version, count = struct.unpack("<3i", head)
    size = path.stat().st_size
    if head.startswith(b"\x93NUMPY"):
        dtype, offset = _npy_header(path)
    elif (magic, version) in _LLMC_DTYPES:
        dtype, offset = np.dtype(_LLMC_DTYPES[magic, version]), _LLMC_HEADER
        if size != offset + count * dtype.itemsize:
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
    shard = MappedFile(path.absolute(), dtype, offset)
    # Ids read with too narrow a dtype all look valid, so the vocabulary check cannot catch this.
    sample = shard.array[:4096]
    if not offset and len(sample) >= 64 and sample[1::2].max() <= 3 < np.median(sample[::2]):
        raise DataError(f"{path}: every other id is 0 or nearly; set dtype wider than {stated}")
    return shard


def _npy_header(path: Path) -> tuple[np.dtype[Any], int]:
    try:
        array = np.load(path, mmap_mode="r")
    except ValueError as error:
        raise DataError(f"{path} is not a whole .npy array ({error}); write it again") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise DataError(
            f"{path} holds {array.dtype} of shape {array.shape}; save one flat array of token ids"
        )
    return array.dtype, array.offset


def _between_separators(tokens: NDArray[Any], tokenizer: Tokenizer) -> tuple[Ints, Ints]:
    """Returns where each document starts and stops, by splitting at every BOS and EOS.

    A file may have an EOS after each document, a BOS before it, or both.
    """
    bos, eos = tokenizer.bos_id, tokenizer.eos_id
    found = [start + np.flatnonzero((c == bos) | (c == eos)) for start, c in _chunks(tokens)]
    cuts = np.concatenate([[-1], *found, [len(tokens)]])
    starts, stops = cuts[:-1] + 1, cuts[1:]
    is_document = stops > starts
    if bos != eos:  # Otherwise an empty document looks just like an EOS and the next BOS.
        is_document[:-1] |= (tokens[stops[:-1]] == eos) & (stops[:-1] > 0)
    return starts[is_document], stops[is_document]
