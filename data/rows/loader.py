"""Training batches from our own data, positioned by a counter and built ahead on a thread."""

from collections.abc import Iterator
from itertools import count

from torchdata import nodes

from .batch import Batch, LocalBatch
from .blend import TrainingRows

STEPS_AHEAD = 2


def local_batches(
    rows: TrainingRows, start: int, sizes: list[int], replica: int
) -> Iterator[LocalBatch]:
    global_batch_size, replicas = sum(sizes), len(sizes)

    def batches() -> Iterator[LocalBatch]:
        for first in count(start, global_batch_size):
            mine = range(first + replica, first + global_batch_size, replicas)
            yield LocalBatch(Batch.stack([rows[index] for index in mine], rows.seq_len), sizes)

    prefetcher: Iterator[LocalBatch] = nodes.Prefetcher(
        nodes.IterableWrapper(batches()), STEPS_AHEAD
    )
    return prefetcher
