"""A blend whose weights change during a run, as a list of segments with fixed weights.

Each segment records how many rows every source had given when it began. So row i depends only on
the segments, and a source goes on from its own place whatever happens to its weight.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction

from pydantic import BaseModel

from .interleave import Interleaving
from .recent import RecentCache


def shares_of(weights: Mapping[str, float]) -> dict[str, Fraction]:
    """Returns each weight as a part of their sum, leaving out the sources that rest."""
    # Converted through `str`, so that weights of 0.7 and 0.3 are exactly 7/10 and 3/10.
    parts = {name: Fraction(str(weight)) for name, weight in weights.items() if weight}
    total = sum(parts.values())
    return {name: part / total for name, part in parts.items()}


class Segment(BaseModel, frozen=True):
    start: int  # its first row
    weights: dict[str, float]  # their order decides between sources that are due together
    samples: dict[str, int] = {}  # how many rows each source gave before `start`
    unsteered: dict[str, float] | None = None  # the recipe's weights, if steering changed them

    @property
    def recipe_weights(self) -> dict[str, float]:
        return self.unsteered or self.weights

    def renamed(self, names: Mapping[str, str]) -> "Segment":
        fields = self.model_dump(exclude={"start"}, exclude_none=True)
        return self.model_copy(
            update={
                field: {names.get(name, name): value for name, value in by_source.items()}
                for field, by_source in fields.items()
            }
        )


class _Turns:
    """One segment's order of sources.

    It takes up the order of its weights at its own first row, not at row 0. A small source comes
    late in that order, so a series of short segments that each began at 0 would never reach it.
    """

    def __init__(self, segment: Segment) -> None:
        shares = shares_of(segment.weights)
        self._names, self._order = list(shares), Interleaving(list(shares.values()))
        self._offsets = Counter(segment.samples)
        self._offsets.subtract(self._counts(segment.start))

    def __getitem__(self, i: int) -> tuple[str, int]:
        source, earlier = self._order[i]
        return self._names[source], earlier + self._offsets[self._names[source]]

    def samples(self, count: int) -> Counter[str]:
        return self._offsets + self._counts(count)

    def _counts(self, count: int) -> Counter[str]:
        return Counter(dict(zip(self._names, self._order.counts(count), strict=True)))


class Blend:
    """Says which source gives each row of a run, and which of its own rows that is."""

    def __init__(self, segments: Sequence[Segment] = ()) -> None:
        self.segments = list(segments)
        self._turns: RecentCache[_Turns] = RecentCache(4)

    def __getitem__(self, i: int) -> tuple[str, int]:
        return self._turns_at(i)[i]

    def samples(self, count: int) -> Counter[str]:
        """Returns how many of the first `count` rows come from each source."""
        return self._turns_at(count).samples(count) if self.segments else Counter()

    def shares(self, i: int) -> dict[str, Fraction]:
        return shares_of(self.segments[self._index(i)].weights)

    def changed(
        self, start: int, weights: Mapping[str, float], steered: Mapping[str, float] | None = None
    ) -> "Blend":
        """Returns the blend with these weights from row `start` on; itself if that is no change.

        `steered` are the weights to draw by, if they are not the recipe's.
        """
        used, given = (
            {n: w for n, w in each.items() if w} for each in (steered or weights, weights)
        )
        if self.segments and (last := self.segments[-1]).start <= start:
            before = shares_of(last.weights), shares_of(last.recipe_weights)
            if before == (shares_of(used), shares_of(given)):
                return self
        segment = Segment(
            start=start,
            weights=used,
            samples=dict(sorted(self.samples(start).items())),
            unsteered=given if steered else None,
        )
        return Blend([*(s for s in self.segments if s.start < start), segment])

    def rows_until(self, name: str, samples: Fraction) -> Fraction | None:
        """Returns how many rows it takes for a source to give `samples`, by the recipe's weights.

        Returns None if the source rests for good before then.
        """
        ends = [segment.start for segment in self.segments[1:]]
        for segment, end in zip(self.segments, [*ends, None], strict=True):
            if share := shares_of(segment.recipe_weights).get(name):
                if end is None or segment.start + samples / share <= end:
                    return segment.start + samples / share
                samples -= share * (end - segment.start)
        return None

    def _index(self, i: int) -> int:
        return bisect_right(self.segments, i, key=lambda segment: segment.start) - 1

    def _turns_at(self, i: int) -> _Turns:
        return self._turns.get(self._index(i), lambda index: _Turns(self.segments[index]))
