"""Training batches from our own data, positioned by a counter and built ahead on a thread."""

from collections.abc import Iterator
from itertools import count

from torchdata import nodes

from .batch import Batch, Share
from .blend import TrainingRows

STEPS_AHEAD = 2


def training_shares(
    rows: TrainingRows, start: int, sizes: list[int], replica: int
) -> Iterator[Share]:
    global_batch_size, replicas = sum(sizes), len(sizes)

    def shares() -> Iterator[Share]:
        for first in count(start, global_batch_size):
            mine = range(first + replica, first + global_batch_size, replicas)
            yield Share(Batch.stack([rows[index] for index in mine], rows.seq_len), sizes)

    prefetcher: Iterator[Share] = nodes.Prefetcher(nodes.IterableWrapper(shares()), STEPS_AHEAD)
    return prefetcher
