"""The index as the text of `tensors.json`.

The text lists every chunk of every tensor: over a million for a 70B model on 512 ranks. But tensors
of one shape are mostly cut alike, so few entries differ. Each of those is parsed or printed once.
"""

import re
from functools import cache

from pydantic import TypeAdapter, ValidationError

from .index import DTYPES, Entry, Index

INDEX = "tensors.json"

_INDEX, _KEY, _ENTRY = TypeAdapter(Index), TypeAdapter(str), TypeAdapter(Entry)
# Only finds where a key and its entry end. Pydantic parses and checks both.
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
    """Raises ValueError if the text is no index."""
    index = _parse_by_entry(text) or _INDEX.validate_json(text)
    for entry, key in {entry: key for key, entry in index.items()}.items():
        if entry.dtype not in DTYPES:
            raise ValueError(f"{entry.dtype} is not a tensor type")
        if not all(len(c.offsets) == len(c.sizes) == len(entry.shape) for c in entry.chunks):
            raise ValueError(f"a chunk of {key} does not have {len(entry.shape)} dimensions")
    return index


def _parse_by_entry(text: bytes) -> Index | None:
    """None for anything unusual, which a slow parse of the whole text then accepts or refuses."""
    index, end, parse = {}, 0, cache(_ENTRY.validate_json)
    while (member := _MEMBER.match(text, end)) and member["separator"] == (b"," if end else b"{"):
        try:
            index[_KEY.validate_json(member["key"])] = parse(member["entry"])
        except ValidationError:
            return None
        end = member.end()
    return index if text[end:].strip(b" \t\r\n") == b"}" else None
