"""Packs items into rows. Largest first, each goes in the fullest row that has room for it.

Items of one size are placed together, so the work depends on the sizes and the rows, and the rows
can be counted from how many items there are of each size.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ..tokens.corpus import Ints


def best_fit(sizes: Ints, capacity: int) -> Ints:
    """Returns the row of each item."""
    placed = [np.repeat(rows, each) for rows, each in _placements(np.bincount(sizes), capacity)]
    rows = np.empty(len(sizes), np.int64)
    rows[np.argsort(-sizes, kind="stable")] = np.concatenate([rows[:0], *placed])
    return rows


def rows_needed(of_size: NDArray[np.integer], capacity: int) -> int:
    """Returns how many rows `best_fit` takes for `of_size[n]` items of size n."""
    return 1 + max((max(rows) for rows, _ in _placements(of_size, capacity)), default=-1)


def _placements(of_size: NDArray[np.integer], capacity: int) -> Iterator[tuple[Sequence[int], int]]:
    """Yields rows, and how many of the next items go in each of them."""
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of `rows_with_room`, sorted
    opened = 0
    for size in np.flatnonzero(of_size)[::-1].tolist():
        left = int(of_size[size])
        while left:
            at = bisect_left(rooms, size)
            room = rooms[at] if at < len(rooms) else capacity
            # A row that takes an item is then the fullest, so it takes all that it can.
            each = min(room // size, left)
            rows: Sequence[int]
            if at == len(rooms):
                rows = range(opened, opened := opened + left // each)
            else:
                waiting = rows_with_room[room]
                rows = waiting[-(left // each) :][::-1]
                del waiting[-len(rows) :]
                if not waiting:
                    del rows_with_room[room], rooms[at]
            yield rows, each
            left -= each * len(rows)
            if room := room - each * size:
                if room not in rows_with_room:
                    rows_with_room[room] = []
                    insort(rooms, room)
                rows_with_room[room] += rows
