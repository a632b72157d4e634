"""Which source gives each sample, so that every prefix of the run follows the weights.

To stay within one sample of its share w, a source must give its k-th sample no earlier than turn
floor((k - 1) / w) and before turn ceil(k / w). Shares sum to 1, so serving the earliest deadline
first meets them all. The arithmetic is on integers, and never drifts.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from heapq import heapify, heappop, heappush
from itertools import islice
from math import lcm
from typing import NamedTuple

from .recent import Recent

_BLOCK = 1024


class _Block(NamedTuple):
    before: list[int]  # each source's samples so far
    turns: list[tuple[int, int]]
    after: list[int]


class Interleaving:
    def __init__(self, weights: Sequence[Fraction]) -> None:
        scale = lcm(*(weight.denominator for weight in weights))
        self._weights = [int(weight * scale) for weight in weights]
        self._total = sum(self._weights)
        self._blocks: Recent[_Block] = Recent(32)

    def __getitem__(self, i: int) -> tuple[int, int]:
        """The source of sample i, and how many samples that source gave before it."""
        if len(self._weights) == 1:
            return 0, i
        return self._blocks.get(i // _BLOCK, self._block).turns[i % _BLOCK]

    def counts(self, count: int) -> list[int]:
        """Each source's part of the first `count` samples."""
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
        """The counts at `turn`, in time proportional to 1 / the smallest share.

        Samples due by `turn` are all given by then, and always go ahead of those that are not.
        So it matters only how many of them wait when the first of the others may go, not which.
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
        """The turns that follow `counts`, which is kept up to date."""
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
