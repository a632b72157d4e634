"""Builds training batches from the recipe's data, a few steps ahead, on a background thread."""

from collections.abc import Iterator
from itertools import count

from torchdata import nodes

from ..errors import DataError
from .batch import Batch, LocalBatch
from .blend import TrainingRows

STEPS_AHEAD = 2


class LocalBatches:
    """Gives this replica's part of every global batch, beginning at the sample number `start`."""

    def __init__(self, rows: TrainingRows, start: int, sizes: list[int], replica: int) -> None:
        self._sizes, self._replica = sizes, replica
        # The thread holds only this list. If it held `self`, it would keep itself alive.
        latest = self._latest = [rows]

        def batches() -> Iterator[tuple[TrainingRows, int, LocalBatch | None]]:
            for first in count(start, sum(sizes)):
                (used,) = latest
                try:
                    batch = _local_batch(used, first, sizes, replica)
                except DataError:  # left for `take` to meet, as the thread would bury its message
                    batch = None
                yield used, first, batch

        self._ahead = nodes.Prefetcher(nodes.IterableWrapper(batches()), STEPS_AHEAD)

    def take(self, rows: TrainingRows) -> LocalBatch:
        """Returns the next batch of `rows`. One that was read ahead from others is built again."""
        self._latest[0] = rows
        used, first, batch = next(self._ahead)
        is_ready = batch is not None and used is rows
        return batch if is_ready else _local_batch(rows, first, self._sizes, self._replica)


def _local_batch(rows: TrainingRows, first: int, sizes: list[int], replica: int) -> LocalBatch:
    mine = range(first + replica, first + sum(sizes), len(sizes))
    return LocalBatch(Batch.stack([rows[index] for index in mine], rows.seq_len), sizes)
