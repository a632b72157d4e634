"""Builds training batches from the recipe's data, a few steps ahead, on a background thread."""

from collections.abc import Iterator
from itertools import count

from torchdata import nodes

from .batch import Batch, LocalBatch
from .blend import TrainingRows

STEPS_AHEAD = 2


def local_batches(
    rows: TrainingRows, start: int, sizes: list[int], replica: int
) -> Iterator[LocalBatch]:
    """Yields this replica's part of every global batch, beginning at the sample number `start`."""
    global_batch_size, replicas = sum(sizes), len(sizes)

    def batches() -> Iterator[LocalBatch]:
        for first in count(start, global_batch_size):
            mine = range(first + replica, first + global_batch_size, replicas)
            yield LocalBatch(Batch.stack([rows[index] for index in mine], rows.seq_len), sizes)

    prefetcher: Iterator[LocalBatch] = nodes.Prefetcher(
        nodes.IterableWrapper(batches()), STEPS_AHEAD
    )
    return prefetcher
