"""Presents one training source as an endless sequence of rows, shuffled anew each epoch.

Plain text is joined end to end and cut into rows, which wastes no space on padding (`JoinedRows`).
Conversations are packed whole, so that a reply stays with its prompt (`PackedRows`).
"""

import numpy as np

from ..errors import DataError
from ..tokens.corpus import Corpus, Ints, Role
from .heaviest_batch import ImageRow, RowShapes
from .packing import Windows, best_fit, cut_windows, row_bounds
from .recent import RecentCache
from .row import Row, read_row
from .shuffle import permutation

_MOST_EPOCHS_SURVEYED = 200


class JoinedRows:
    """Rows of plain text, made by joining shuffled documents and cutting every `seq_len` pairs.

    A row that reaches the end of one epoch continues with the start of the next.
    """

    def __init__(self, corpus: Corpus, seq_len: int, key: tuple[int, str]) -> None:
        self._corpus, self._seq_len, self._key = corpus, seq_len, key
        self._epochs: RecentCache[tuple[Ints, Ints]] = RecentCache(2)
        self.pairs_per_epoch = int(corpus.pairs.sum())

    def __getitem__(self, i: int) -> Row:
        epoch, start = divmod(i * self._seq_len, self.pairs_per_epoch)
        parts, missing = [], self._seq_len
        while missing:
            stop = min(start + missing, self.pairs_per_epoch)
            parts.append(self._windows(epoch, start, stop))
            epoch, start, missing = epoch + 1, 0, missing - (stop - start)
        documents, firsts, counts = map(np.concatenate, zip(*parts, strict=True))
        return read_row(self._corpus, documents, firsts, counts, self._seq_len)

    def shapes(self, rows: int) -> RowShapes:
        """Returns the shapes of the first `rows` rows, up to `_MOST_EPOCHS_SURVEYED` epochs."""
        most = max(1, _MOST_EPOCHS_SURVEYED * self.pairs_per_epoch // self._seq_len)
        row_edges = np.arange(min(rows, most) + 1) * self._seq_len
        edges, total = [row_edges], int(row_edges[-1])
        for epoch, start in enumerate(range(0, total, self.pairs_per_epoch)):
            bounds = self._epochs.get(epoch, self._shuffle)[1]
            edges.append(start + bounds[: bounds.searchsorted(total - start)])
        cuts = np.unique(np.concatenate(edges))
        return RowShapes.of(np.diff(cuts), cuts.searchsorted(row_edges))

    def _windows(self, epoch: int, start: int, stop: int) -> Windows:
        order, bounds = self._epochs.get(epoch, self._shuffle)
        first, last = bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop)
        cuts = bounds[first : last + 1].copy()
        cuts[0], cuts[-1] = start, stop
        return Windows(order[first:last], cuts[:-1] - bounds[first:last], np.diff(cuts))

    def _shuffle(self, epoch: int) -> tuple[Ints, Ints]:
        order = permutation(len(self._corpus), *self._key, epoch)
        return order, np.concatenate([[0], np.cumsum(self._corpus.pairs[order])])


class PackedRows:
    """Rows of conversations, in which a conversation is cut only if it is longer than a row.

    The packing is computed once, from the windows' lengths alone. So every epoch has the same
    number of rows, and row i can be built without the rows before it. Each epoch shuffles the rows,
    and also swaps windows of equal length among their places, which varies the windows that share a
    row.
    """

    def __init__(self, corpus: Corpus, seq_len: int, key: tuple[int, str]) -> None:
        self._corpus, self._seq_len, self._key = corpus, seq_len, key
        self._epochs: RecentCache[tuple[Ints, Ints]] = RecentCache(2)
        if not corpus.targets.any():
            raise DataError(f"{corpus.label}: no conversation has an assistant reply to train on")
        windows = cut_windows(corpus, seq_len, corpus.label)
        windows = windows.take(_with_targets(corpus, windows))
        self._windows = windows.take(np.argsort(windows.counts, kind="stable"))
        rows = best_fit(self._windows.counts, seq_len)
        self._places = np.argsort(rows, kind="stable")
        self._bounds = row_bounds(rows[self._places])
        self.pairs_per_epoch = (len(self._bounds) - 1) * seq_len

    def __getitem__(self, i: int) -> Row:
        epoch, at = divmod(i, len(self._bounds) - 1)
        rows, dealt = self._epochs.get(epoch, self._shuffle)
        places = self._places[self._bounds[rows[at]] : self._bounds[rows[at] + 1]]
        return read_row(self._corpus, *self._windows.take(dealt[places]), self._seq_len)

    def shapes(self, rows: int) -> RowShapes:
        """Returns the shapes of the first `rows` rows. Later epochs only reorder the first's."""
        everything = RowShapes.of(self._windows.counts[self._places], self._bounds)
        order, dealt = self._epochs.get(0, self._shuffle)
        documents, place_of = self._windows.documents[dealt[self._places]], np.argsort(order)
        images = ImageRow.among(
            self._corpus, documents, self._bounds, lambda i: self[int(place_of[i])]
        )
        first = order[:rows]
        return RowShapes(everything.documents[first], everything.longest[first], images)

    def _shuffle(self, epoch: int) -> tuple[Ints, Ints]:
        mixed = permutation(len(self._places), *self._key, epoch, "windows")
        dealt = mixed[np.argsort(self._windows.counts[mixed], kind="stable")]
        return permutation(len(self._bounds) - 1, *self._key, epoch), dealt


def _with_targets(corpus: Corpus, windows: Windows) -> Ints:
    """Returns the indices of windows that hold part of a reply. The others give no gradient."""
    assert corpus.roles is not None
    keep = corpus.targets[windows.documents] > 0
    starts = corpus.index["start"][windows.documents] + windows.firsts + 1
    for k in np.flatnonzero(windows.counts < corpus.pairs[windows.documents]):
        roles = corpus.roles.array[starts[k] : starts[k] + windows.counts[k]]
        keep[k] = (roles != Role.CONTEXT).any()
    return np.flatnonzero(keep)
