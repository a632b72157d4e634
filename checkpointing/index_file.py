"""Writes and parses `tensors.json`, the file that holds a checkpoint's index.

The file lists every chunk of every tensor: over a million for a 70B model on 512 ranks. But tensors
of the same shape are mostly sharded the same way, so there are few distinct entries. To save time,
each distinct entry is parsed or serialised only once.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache

from pydantic import TypeAdapter, ValidationError

from .index import DTYPES, Entry, Index, shard_file

INDEX = "tensors.json"
_MOST_DIMENSIONS = 64  # as in torch

_INDEX, _KEY, _ENTRY = TypeAdapter(Index), TypeAdapter(str), TypeAdapter(Entry)
# This pattern only finds where a key and its entry end. Pydantic parses and checks both.
_MEMBER = re.compile(
    rb"""
    [ \t\r\n]* (?P<separator> [{,] )
    (?P<key> [^"]*+ " [^"]*+ " [^:]*+ ) :
    (?P<entry> [^{]*+ \{ [^{}]*+ (?: \{ [^}]*+ \} [^{}]*+ )* \} )  # the inner braces are chunks
    """,
    re.VERBOSE,
)


def dump_index(index: Index) -> bytes:
    dump = cache(_ENTRY.dump_json)
    members = (_KEY.dump_json(key) + b":" + dump(entry) for key, entry in index.items())
    return b"{" + b",".join(members) + b"}"


def parse_index(text: bytes) -> Index:
    """Parses the text of `tensors.json`. Raises ValueError if it is not a valid index."""
    index = _parse_by_entry(text) or _INDEX.validate_json(text)
    for entry, key in {entry: key for key, entry in index.items()}.items():
        if entry.dtype not in DTYPES:
            raise ValueError(f"{entry.dtype} is not a tensor type")
        if not all(len(c.offsets) == len(c.sizes) == len(entry.shape) for c in entry.chunks):
            raise ValueError(f"a chunk of {key} does not have {len(entry.shape)} dimensions")
    return index


def check_index(index: Index, file_sizes: Mapping[str, int]) -> None:
    """Raises ValueError unless files of these sizes could hold the index's tensors.

    Readers allocate by the index's shapes, so this bounds their memory by the checkpoint's size.
    """
    keys, needed = {entry: key for key, entry in index.items()}, Counter[int]()
    for entry, count in Counter(index.values()).items():
        key, shape, chunks = keys[entry], entry.shape, entry.chunks
        if len(shape) > _MOST_DIMENSIONS or math.prod(max(1, abs(n)) for n in shape) >= 2**60:
            raise ValueError(f"the shape of {key} is too large")
        if min(shape, default=0) < 0:
            raise ValueError(f"the shape of {key} is negative")
        for chunk in chunks:
            spans = zip(chunk.offsets, chunk.sizes, shape, strict=True)
            if not all(0 <= start <= start + size <= end for start, size, end in spans):
                raise ValueError(f"a chunk of {key} lies outside it")
            needed[chunk.rank] += count * math.prod(chunk.sizes) * DTYPES[entry.dtype].itemsize
        if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(shape):
            raise ValueError(f"it lists only part of {key}, or a part twice")
        if len({chunk.rank for chunk in chunks}) < len(chunks):
            raise ValueError(f"it lists two chunks of {key} in one file")
    for rank, nbytes in needed.items():
        if (name := shard_file(rank)) not in file_sizes:
            raise ValueError(f"{name} is not in the checkpoint's manifest")
        if nbytes > file_sizes[name]:
            raise ValueError(f"it lists more than {name} can hold")


def _parse_by_entry(text: bytes) -> Index | None:
    """Parses the index quickly, by parsing each distinct entry only once.

    Returns None for any unusual text, which the caller then parses whole to accept or refuse it.
    """
    index, end, parse = {}, 0, cache(_ENTRY.validate_json)
    while (member := _MEMBER.match(text, end)) and member["separator"] == (b"," if end else b"{"):
        try:
            index[_KEY.validate_json(member["key"])] = parse(member["entry"])
        except ValidationError:
            return None
        end = member.end()
    return index if text[end:].strip(b" \t\r\n") == b"}" else None
