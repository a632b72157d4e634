"""Cuts documents into windows, and packs whole windows into rows.

A window is a piece of a document, at most `seq_len` long, and a short document is a single window.
Packing several windows into a row saves the compute that padding would waste. A window is never
split to fill a row, so the context of each target does not depend on how the rows were packed.
"""

import logging
from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from ..tokens.corpus import Corpus, Ints
from .heaviest_batch import ImageRow, RowShapes
from .row import Row, read_row
from .shuffle import permutation

logger = logging.getLogger(__name__)


class Windows(NamedTuple):
    documents: Ints
    firsts: Ints  # the offset of each window's first pair within its document
    counts: Ints  # the number of pairs in each window

    def take(self, which: Ints | slice) -> "Windows":
        return Windows(self.documents[which], self.firsts[which], self.counts[which])


def check_images_fit(corpus: Corpus, seq_len: int, label: str) -> None:
    """Refuses to cut a conversation with images, as a later window would not see them."""
    if corpus.has_images and len(
        long := np.flatnonzero(corpus.image_counts * (corpus.pairs > seq_len))
    ):
        (file,), (line,) = corpus.origins(long[:1])
        raise DataError(
            f"{label}: {len(long):,} conversation(s) with images do not fit seq_len {seq_len}, and "
            f"cannot be cut (the first is {file}:{line}); raise data.seq_len to "
            f"{corpus.pairs[long].max()}, give an image fewer tokens with data.image_processor, or "
            "remove those records"
        )


def cut_windows(corpus: Corpus, seq_len: int, label: str) -> Windows:
    """Cuts every document into windows of at most `seq_len` pairs, and returns them in order."""
    check_images_fit(corpus, seq_len, label)
    each = -(-corpus.pairs // seq_len)
    if corpus.is_chat and len(long := np.flatnonzero(each > 1)):
        (file,), (line,) = corpus.origins(long[:1])
        logger.warning(
            f"{label}: {len(long):,} of {len(corpus):,} conversations do not fit seq_len {seq_len} "
            f"(the first is {file}:{line}; the longest needs {corpus.pairs.max():,}). Each is cut "
            "into windows: no reply is dropped, but a window does not see the one before it."
        )
    documents = np.repeat(np.arange(len(corpus)), each)
    firsts = (np.arange(len(documents)) - np.repeat(np.cumsum(each) - each, each)) * seq_len
    return Windows(documents, firsts, np.minimum(corpus.pairs[documents] - firsts, seq_len))


def best_fit(sizes: Ints, capacity: int) -> Ints:
    """Returns the row of each item. Largest first, each goes in the fullest row that has room."""
    order = np.argsort(-sizes, kind="stable")
    rows_with_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of `rows_with_room`, sorted
    placed, opened = [], 0
    for size in sizes[order].tolist():
        at = bisect_left(rooms, size)
        if at == len(rooms):
            row, room = opened, capacity
            opened += 1
        else:
            room = rooms[at]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[at]
        placed.append(row)
        if room := room - size:
            if room not in rows_with_room:
                rows_with_room[room] = []
                insort(rooms, room)
            rows_with_room[room].append(row)
    rows = np.empty(len(sizes), np.int64)
    rows[order] = placed
    return rows


def row_bounds(rows: Ints) -> Ints:
    """Returns where each run of equal values starts, and then where the last run ends."""
    return np.flatnonzero(np.diff(rows, prepend=-1, append=-1))


class ValidationRows:
    """The rows of a validation set.

    The rows and their order depend only on the set, `seq_len` and `pack`.
    """

    def __init__(self, corpus: Corpus, seq_len: int, *, pack: bool = True, label: str = "") -> None:
        self.corpus = corpus
        self.seq_len = seq_len
        windows = cut_windows(corpus, seq_len, label or corpus.label)
        is_last = windows.firsts + windows.counts == corpus.pairs[windows.documents]

        # Only a document's last window can share a row, as its earlier windows fill a row each.
        # A shared row forms a group with the earlier windows of its documents, which come just
        # before it, so that any run of consecutive rows holds mostly whole documents. The groups
        # are shuffled, because packing sorts by length and files are often sorted too.
        if pack:
            mixed = permutation(len(corpus), "documents")
            shared = np.empty(len(corpus), np.int64)
            shared[mixed] = best_fit(windows.counts[is_last][mixed], seq_len)
        else:
            shared = np.arange(len(corpus))
        groups = permutation(int(shared.max()) + 1, "rows")[shared][windows.documents]
        order = np.lexsort((is_last, groups))
        self._windows = windows.take(order)
        self._bounds = row_bounds(np.where(is_last[order], groups[order], len(corpus) + order))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, i: int) -> Row:
        i = range(len(self))[i]
        windows = self._windows.take(slice(self._bounds[i], self._bounds[i + 1]))
        return read_row(self.corpus, *windows, self.seq_len)

    def shapes(self) -> RowShapes:
        images = ImageRow.among(
            self.corpus, self._windows.documents, self._bounds, self.__getitem__
        )
        return RowShapes.of(self._windows.counts, self._bounds)._replace(images=images)
