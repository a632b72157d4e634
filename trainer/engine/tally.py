"""Keeps named sums and counts, so that a mean is divided once, after everything is merged."""

from collections.abc import Iterable
from typing import Self


class Tally:
    """A float64 sum and a count for each name.

    Tallies need not agree on their names: merging keeps every name that any of them has.
    """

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
        """Returns each name's sum divided by its count, leaving out names whose count is zero."""
        return {name: total / count for name, (total, count) in self.totals.items() if count}
