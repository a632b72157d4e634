"""Named sums and counts, which are divided only once."""

from collections.abc import Iterable
from typing import Self


class Tally:
    """Name -> (float64 sum, count). Merging needs no list of names, so none can be lost."""

    def __init__(self) -> None:
        self.totals: dict[str, tuple[float, int]] = {}

    def add(self, name: str, total: float, count: int) -> None:
        before, counted = self.totals.get(name, (0.0, 0))
        self.totals[name] = (before + total, counted + count)

    @classmethod
    def merged(cls, tallies: Iterable[Self]) -> Self:
        result = cls()
        for tally in tallies:
            for name, (total, count) in tally.totals.items():
                result.add(name, total, count)
        return result

    def overall(self) -> tuple[float, int]:
        """The sum and the count over all names."""
        return sum(t for t, _ in self.totals.values()), sum(n for _, n in self.totals.values())

    def means(self) -> dict[str, float]:
        """A name with a count of zero has no value."""
        return {name: total / count for name, (total, count) in self.totals.items() if count}
