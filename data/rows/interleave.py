"""Decides which source supplies each sample, so that every prefix of the run follows the weights.

Drawing sources at random would match the weights only on average, so they are scheduled instead.
Call each sample of the run a turn. To stay within one sample of its share w, a source must give its
k-th sample no earlier than turn floor((k - 1) / w) and before turn ceil(k / w). The shares sum to
1, so always serving the earliest deadline meets every deadline. The arithmetic is on integers, so
it never drifts.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from heapq import heapify, heappop, heappush
from itertools import islice
from math import lcm
from typing import NamedTuple

from .recent import RecentCache

_BLOCK = 1024


class _Block(NamedTuple):
    before: list[int]  # how many samples each source gave before this block
    turns: list[tuple[int, int]]
    after: list[int]


class Interleaving:
    """The order in which sources with these fixed weights supply the samples."""

    def __init__(self, weights: Sequence[Fraction]) -> None:
        scale = lcm(*(weight.denominator for weight in weights))
        self._weights = [int(weight * scale) for weight in weights]
        self._total = sum(self._weights)
        self._blocks: RecentCache[_Block] = RecentCache(32)

    def __getitem__(self, i: int) -> tuple[int, int]:
        """Returns the source of sample i, and how many samples that source gave before it."""
        if len(self._weights) == 1:
            return 0, i
        return self._blocks.get(i // _BLOCK, self._block).turns[i % _BLOCK]

    def counts(self, count: int) -> list[int]:
        """Returns how many of the first `count` samples come from each source."""
        block = self._blocks.get(count // _BLOCK, self._block)
        counts = block.before.copy()
        for source, _ in block.turns[: count % _BLOCK]:
            counts[source] += 1
        return counts

    def _block(self, number: int) -> _Block:
        previous = self._blocks.values.get(number - 1)
        before = previous.after if previous else self._seek(number * _BLOCK)
        after = before.copy()
        return _Block(before, list(islice(self._serve(after), _BLOCK)), after)

    def _seek(self, turn: int) -> list[int]:
        """Returns each source's sample count at `turn`, without replaying the run from turn 0.

        Samples whose deadline is at or before `turn` are all given by then, and always go ahead of
        samples with a later deadline. So the replay can begin at `start`, the first turn at which
        one of those later samples may be given. It matters only how many of the earlier samples are
        still waiting at `start`, not which. The time taken is proportional to 1 / the smallest
        share.
        """
        total = self._total
        start = min(weight * turn // total * total // weight for weight in self._weights)
        counts = [weight * start // total for weight in self._weights]
        behind = [s for s, weight in enumerate(self._weights) if weight * start % total]
        for source in behind[: start - sum(counts)]:
            counts[source] += 1
        for _ in islice(self._serve(counts), turn - start):
            pass
        return counts

    def _serve(self, counts: list[int]) -> Iterator[tuple[int, int]]:
        """Yields the turns that follow the state in `counts`, and updates `counts` in place."""
        weights, total, turn = self._weights, self._total, sum(counts)
        waiting = [(counts[s] * total // weight, s) for s, weight in enumerate(weights)]
        heapify(waiting)
        ready: list[tuple[int, int]] = []
        while True:
            while waiting and waiting[0][0] <= turn:
                _, source = heappop(waiting)
                heappush(ready, (-(-(counts[source] + 1) * total // weights[source]), source))
            _, source = heappop(ready)
            counts[source] += 1
            heappush(waiting, (counts[source] * total // weights[source], source))
            turn += 1
            yield source, counts[source] - 1
