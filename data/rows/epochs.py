"""Presents one training source as an endless sequence of rows, shuffled anew each epoch.

Plain text is joined end to end and cut into rows, which wastes no space on padding (`JoinedRows`).
Conversations are packed whole, so that a reply stays with its prompt (`PackedRows`). Both go
through the source a bucket at a time (see buckets.py), and find row i from the buckets' sizes.
"""

from abc import ABC, abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ..errors import DataError
from ..tokens.corpus import Corpus, Entries, Ints, Role, Windows
from ..tokens.store import run_bounds
from .best_fit import best_fit, rows_needed
from .buckets import Buckets
from .heaviest_batch import ImageRow, RowShapes
from .packing import check_conversations_fit, cut_windows
from .recent import RecentCache
from .row import Row, read_row
from .shuffle import permutation

Contents = TypeVar("Contents")
Key = tuple[int | str, ...]

_MOST_EPOCHS_SURVEYED = 200
_ROLES_AT_ONCE = 1 << 22
_COUNTS_AT_ONCE = 1 << 29  # of each length in each bucket


class _BucketedRows(ABC, Generic[Contents]):
    def __init__(self, corpus: Corpus, seq_len: int, key: tuple[int, str]) -> None:
        self._corpus, self._seq_len, self._key = corpus, seq_len, key
        self._buckets = Buckets.of(corpus)
        self._loaded: RecentCache[Contents] = RecentCache(1)
        self._epochs: RecentCache[tuple[Ints, Ints]] = RecentCache(2)
        self._shuffled: RecentCache[Future[tuple[Contents, Ints, Ints]]] = RecentCache(2)
        self._reader = ThreadPoolExecutor(1)  # one, so that only one bucket is ever being built
        self._sizes = np.array(self._bucket_sizes(), np.int64)
        self.pairs_per_epoch = int(self._sizes.sum())

    @abstractmethod
    def _bucket_sizes(self) -> list[int]:
        """Returns how many pairs of an epoch each bucket fills."""

    @abstractmethod
    def _load(self, bucket: int) -> Contents: ...

    @abstractmethod
    def _shuffle(self, contents: Contents, key: Key) -> tuple[Ints, Ints]: ...

    def _locate(self, pair: int) -> tuple[Contents, Ints, Ints, int]:
        """Returns the bucket that a pair is in, its shuffle, and the pair's offset in it."""
        visit, offset, size = self._visit_at(pair)
        found = self._shuffled.get(visit, self._begin_visit).result()
        if self._buckets.count > 1 and 2 * offset > size:
            # Reading a bucket's index from thousands of files takes longer than a few steps.
            self._shuffled.get(self._visit_at(pair - offset + size)[0], self._begin_visit)
        return *found, offset

    def _visit_at(self, pair: int) -> tuple[int, int, int]:
        """Returns a number for the pair's epoch and bucket, its offset, and the bucket's size."""
        epoch, at = divmod(pair, self.pairs_per_epoch)
        order, bounds = self._epochs.get(epoch, self._order_buckets)
        place = int(bounds.searchsorted(at, "right")) - 1
        bucket = int(order[place])
        offset = at - int(bounds[place])
        return epoch * self._buckets.count + bucket, offset, int(self._sizes[bucket])

    def _begin_visit(self, visit: int) -> Future[tuple[Contents, Ints, Ints]]:
        return self._reader.submit(self._visit, visit)

    def _order_buckets(self, epoch: int) -> tuple[Ints, Ints]:
        order = permutation(self._buckets.count, *self._key, epoch, "buckets")
        return order, np.concatenate([[0], np.cumsum(self._sizes[order])])

    def _visit(self, visit: int) -> tuple[Contents, Ints, Ints]:
        epoch, bucket = divmod(visit, self._buckets.count)
        key = (*self._key, epoch, bucket) if self._buckets.count > 1 else (*self._key, epoch)
        contents = self._loaded.get(bucket, self._load)
        return contents, *self._shuffle(contents, key)


class JoinedRows(_BucketedRows[Windows]):
    """Rows of plain text, made by joining shuffled documents and cutting every `seq_len` pairs.

    A row that reaches the end of one bucket or epoch continues with the start of the next.
    """

    def __getitem__(self, i: int) -> Row:
        parts, pair, end = [], i * self._seq_len, (i + 1) * self._seq_len
        while pair < end:
            documents, order, bounds, start = self._locate(pair)
            stop = min(start + end - pair, int(bounds[-1]))
            first, last = bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop)
            cuts = bounds[first : last + 1].copy()
            cuts[0], cuts[-1] = start, stop
            cut = {"firsts": cuts[:-1] - bounds[first:last], "counts": np.diff(cuts)}
            parts.append(documents.take(order[first:last])._replace(**cut))
            pair += stop - start
        return read_row(self._corpus, Windows.joined(parts), self._seq_len)

    def shapes(self, rows: int) -> RowShapes:
        """Returns the shapes of the first `rows` rows, within the first bucket or some epochs."""
        most = _MOST_EPOCHS_SURVEYED * self.pairs_per_epoch
        if self._buckets.count > 1:
            most = int(self._locate(0)[2][-1])
        row_edges = np.arange(min(rows, max(1, most // self._seq_len)) + 1) * self._seq_len
        edges, pair, total = [row_edges], 0, int(row_edges[-1])
        while pair < total:
            bounds = self._locate(pair)[2]
            edges.append(pair + bounds[: bounds.searchsorted(total - pair)])
            pair += int(bounds[-1])
        cuts = np.unique(np.concatenate(edges))
        return RowShapes.of(np.diff(cuts), cuts.searchsorted(row_edges))

    def _bucket_sizes(self) -> list[int]:
        corpus, buckets = self._corpus, self._buckets

        def add_up() -> list[int]:
            sizes = np.zeros(buckets.count, np.int64)
            for documents, entries in corpus.chunks():
                np.add.at(sizes, buckets.owners(documents), corpus.pairs_of(entries))
            return list(sizes.tolist())

        if buckets.count == 1:
            return [corpus.total_targets]
        return corpus.remember(["pairs in buckets", buckets.count], add_up)

    def _load(self, bucket: int) -> Windows:
        return self._corpus.whole(self._buckets.members(bucket))

    def _shuffle(self, contents: Windows, key: Key) -> tuple[Ints, Ints]:
        order = permutation(len(contents.counts), *key)
        return order, np.concatenate([[0], np.cumsum(contents.counts[order])])


class _Packing(NamedTuple):
    """Row i has the windows `places[bounds[i] : bounds[i + 1]]`."""

    windows: Windows  # from the shortest to the longest
    places: Ints
    bounds: Ints


class PackedRows(_BucketedRows[_Packing]):
    """Rows of conversations, in which a conversation is cut only if it is longer than a row.

    A bucket's packing follows from its windows' lengths alone. So every epoch has the same number
    of rows, and row i can be built without the rows before it. Each epoch shuffles the rows, and
    also swaps windows of equal length among their places, which varies the windows that share a
    row.
    """

    def __init__(self, corpus: Corpus, seq_len: int, key: tuple[int, str]) -> None:
        if not corpus.total_targets:
            raise DataError(f"{corpus.label}: no conversation has an assistant reply to train on")
        check_conversations_fit(corpus, seq_len, corpus.label)
        super().__init__(corpus, seq_len, key)

    def __getitem__(self, i: int) -> Row:
        (windows, places, bounds), rows, dealt, offset = self._locate(i * self._seq_len)
        row = rows[offset // self._seq_len]
        chosen = dealt[places[bounds[row] : bounds[row + 1]]]
        return read_row(self._corpus, windows.take(chosen), self._seq_len)

    def shapes(self, rows: int) -> RowShapes:
        """Returns the shapes of the first `rows` rows, within the first bucket."""
        (windows, places, bounds), order, dealt, _ = self._locate(0)
        everything = RowShapes.of(windows.counts[places], bounds)
        images = ImageRow.among(self._corpus, windows.take(dealt[places]), bounds, self._seq_len)
        first = order[:rows]
        return RowShapes(everything.documents[first], everything.longest[first], images)

    def _bucket_sizes(self) -> list[int]:
        buckets, seq_len = self._buckets, self._seq_len

        def count_rows() -> list[int]:
            rows, step = [], max(1, _COUNTS_AT_ONCE // seq_len)
            for first in range(0, buckets.count, step):  # one pass, unless the source is vast
                of_length = np.zeros((min(step, buckets.count - first), seq_len + 1), np.int32)
                for documents, entries in self._corpus.chunks():
                    here = buckets.owners(documents) // step == first // step
                    windows = self._windows(documents[here], entries[here])
                    owners = buckets.owners(windows.documents) - first
                    np.add.at(of_length, (owners, windows.counts), 1)
                rows += [rows_needed(counts, seq_len) for counts in of_length]
            return rows

        if buckets.count == 1:
            rows = [len(self._loaded.get(0, self._load).bounds) - 1]
        else:
            rows = self._corpus.remember(["rows in buckets", buckets.count, seq_len], count_rows)
        return [count * seq_len for count in rows]

    def _load(self, bucket: int) -> _Packing:
        chunks = self._corpus.chunks(self._buckets.members(bucket))
        windows = Windows.joined([self._windows(*chunk) for chunk in chunks])
        windows = windows.take(np.argsort(windows.counts, kind="stable"))
        rows = best_fit(windows.counts, self._seq_len)
        places = np.argsort(rows, kind="stable")
        return _Packing(windows, places, run_bounds(rows[places]))

    def _shuffle(self, contents: _Packing, key: Key) -> tuple[Ints, Ints]:
        mixed = permutation(len(contents.places), *key, "windows")
        dealt = mixed[np.argsort(contents.windows.counts[mixed], kind="stable")]
        return permutation(len(contents.bounds) - 1, *key), dealt

    def _windows(self, documents: Ints, entries: Entries) -> Windows:
        """Returns the windows that hold part of a reply. The others give no gradient."""
        corpus = self._corpus
        windows = cut_windows(corpus.whole(documents, entries), self._seq_len)
        targets = entries["targets"][documents.searchsorted(windows.documents)]
        keep = targets > 0
        # Only a window that the document's context could fill needs to be looked at.
        doubtful = np.flatnonzero(keep & (windows.counts <= windows.lengths - 1 - targets))
        step = max(1, _ROLES_AT_ONCE // self._seq_len)
        for some in (doubtful[at : at + step] for at in range(0, len(doubtful), step)):
            is_target = corpus.roles(windows.take(some)) != Role.CONTEXT
            starts = np.cumsum(windows.counts[some] + 1) - windows.counts[some] - 1
            is_target[starts] = False  # a window's first token is only an input
            keep[some] = np.logical_or.reduceat(is_target, starts)
        return windows.take(keep)
