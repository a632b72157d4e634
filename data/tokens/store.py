"""Defines `TokenStore`, which presents the shards of a source as one sequence of documents.

It holds a few numbers for each shard and nothing for each document, whatever the source's size.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cache.entry import ROLES, TOKENS, CacheEntry
from .cache.folder import key_for
from .cache.index import BLOCK, INDEX, Entries, decode, read_blocks
from .shards import Shard

Ints = NDArray[np.int64]

_BLOCKS_AT_ONCE = 256
_GAP = 1 << 11  # Places that are this close are read together.
_STRETCH = 1 << 22  # the most values to hold at once, when places are read together


class TokenStore:
    """Documents, tokens, files and groups are each numbered through all the shards, in order."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards, self.cache = shards, shards[0].builder.cache
        self.summaries = summaries = [shard.entry.summary for shard in shards]
        names = (bytes(file.path) for shard in shards for file in shard.files)
        self.files = [name.decode(errors="backslashreplace") for name in names]  # fit to be stored
        self.groups = [group for summary in summaries for group in summary.groups]
        self.first_document = _starts([summary.documents for summary in summaries])
        self.first_token = _starts([summary.tokens for summary in summaries])
        self.first_file = _starts([len(shard.files) for shard in shards])
        self._first_group = _starts([len(summary.groups) for summary in summaries])
        self._first_block = _starts([-(-summary.documents // BLOCK) for summary in summaries])
        dtypes = {summary.dtype for summary in summaries}
        self.dtype = np.dtype(dtypes.pop() if len(dtypes) == 1 else np.int64)

    def __len__(self) -> int:
        return int(self.first_document[-1])

    @property
    def in_place(self) -> bool:
        """Whether the tokens are in the user's own files."""
        return self.shards[0].files[0].holds_tokens

    @cached_property
    def key(self) -> str:
        return key_for([summary.content for summary in self.summaries])

    def entries(self, documents: Ints) -> Entries:
        """Reads the index of these documents, which must be in rising order."""
        owners = self.first_document.searchsorted(documents, "right") - 1
        blocks, rows = np.divmod(documents - self.first_document[owners], BLOCK)
        firsts = run_bounds(blocks + self._first_block[owners])  # of each block, in `documents`
        entries = np.empty(len(documents), INDEX)
        for at in range(0, len(firsts) - 1, _BLOCKS_AT_ONCE):
            bounds = firsts[at : at + _BLOCKS_AT_ONCE + 1]
            here, starts, packed = slice(bounds[0], bounds[-1]), bounds[:-1], []
            for a, b in pairwise(run_bounds(owners[starts]).tolist()):
                read = partial(read_blocks, numbers=blocks[starts[a:b]].tolist())
                packed += self.shards[owners[starts[a]]].read(read)
            places = np.repeat(np.arange(len(starts)) * BLOCK, np.diff(bounds)) + rows[here]
            entries[here] = decode(packed, len(starts), places)
        entries["start"] += self.first_token[owners]
        entries["file"] += self.first_file[owners]
        entries["group"] += self._first_group[owners]
        return entries

    def tokens(self, starts: Ints, stops: Ints) -> NDArray[Any]:
        """Returns these spans of the stored tokens, joined. No span may cross between shards."""
        return self._read(TOKENS, self.dtype, starts, stops)

    def roles(self, starts: Ints, stops: Ints) -> NDArray[np.uint8]:
        return self._read(ROLES, np.dtype("u1"), starts, stops)

    def tokens_at(self, places: Ints) -> Ints:
        """Returns the token at each place. This is the quick way to read one of every document."""
        order = np.argsort(places, kind="stable")
        places, found = places[order], np.empty(len(places), np.int64)
        for a, b in pairwise(run_bounds(places // _STRETCH).tolist()):
            here = places[a:b]
            owners = self.first_token.searchsorted(here, "right")
            is_first = np.r_[True, (np.diff(here) > _GAP) | (np.diff(owners) > 0)]
            starts, stops = here[is_first], here[np.r_[is_first[1:], True]] + 1
            shifts = (np.cumsum(stops - starts) - stops)[np.cumsum(is_first) - 1]
            found[order[a:b]] = self.tokens(starts, stops)[here + shifts]
        return found

    def stretches(self, shard: int) -> Iterator[tuple[Ints, Ints]]:
        """Yields spans that cover a shard's tokens, each small enough to read at once."""
        first, stop = self.first_token[shard : shard + 2].tolist()
        for start in range(first, stop, _STRETCH):
            yield np.array([start]), np.array([min(start + _STRETCH, stop)])

    def _read(self, name: str, dtype: np.dtype[Any], starts: Ints, stops: Ints) -> NDArray[Any]:
        owners = self.first_token.searchsorted(starts, "right") - 1
        firsts = starts - self.first_token[owners]
        spans: dict[int, dict[int, tuple[int, int]]] = {}
        columns = owners.tolist(), firsts.tolist(), (stops - starts).tolist()
        for k, (owner, first, count) in enumerate(zip(*columns, strict=True)):
            if count:
                spans.setdefault(owner, {})[k] = first, count
        pieces: list[NDArray[Any]] = [np.empty(0, dtype)] * (len(starts) + 1)
        for owner, own in spans.items():
            found = self.shards[owner].read(partial(_values, name=name, spans=list(own.values())))
            for k, piece in zip(own, found, strict=True):
                pieces[k] = piece
        return np.concatenate(pieces, dtype=dtype, casting="unsafe")


def _values(entry: CacheEntry, name: str, spans: Sequence[tuple[int, int]]) -> list[NDArray[Any]]:
    """Each span is its first value and a count."""
    dtype = np.dtype(entry.summary.dtype if name == TOKENS else "u1")
    size, header = dtype.itemsize, entry.summary.header
    in_bytes = [(header + size * first, header + size * (first + n)) for first, n in spans]
    return [np.frombuffer(piece, dtype) for piece in entry.file(name).read(in_bytes)]


def _starts(sizes: Sequence[int]) -> Ints:
    return np.cumsum([0, *sizes], dtype=np.int64)


def run_bounds(values: Ints) -> Ints:
    """Returns where each run of equal values starts, and then where the last run ends."""
    return np.flatnonzero(np.diff(values, prepend=-1, append=-1))
