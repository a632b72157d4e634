"""Keeps named sums and counts, so that a mean is divided once, after everything is merged."""

from collections.abc import Iterable, Mapping
from typing import Self

import torch
from torch import Tensor

from ..parallel.world import World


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


def count_shares(
    counts: Iterable[Mapping[str, Tensor]], lengths: Iterable[Mapping[str, int]], world: World
) -> dict[str, dict[str, list[float]]]:
    """Sums the vectors of counts over all ranks, and returns each count's share of its vector.

    The vector named `expert_load/3` is found under `["expert_load"]["3"]`. Stages have different
    names, so `lengths` gives every rank's. Every rank must call this.
    """
    sizes = {name: size for of_rank in lengths for name, size in of_rank.items()}
    if not sizes:
        return {}
    names = sorted(sizes, key=lambda name: (len(name), name))  # so that 2 comes before 10
    flat = torch.zeros(sum(sizes.values()), dtype=torch.float64, device=world.device.location)
    spans = [sizes[name] for name in names]
    totals = dict(zip(names, flat.split(spans), strict=True))
    for named in counts:
        for name, values in named.items():
            totals[name] += values
    world.sum_on_device(flat)
    shares: dict[str, dict[str, list[float]]] = {}
    for name, total in zip(names, flat.cpu().split(spans), strict=True):
        group, _, part = name.partition("/")
        vector = (total / total.sum().clamp(min=1)).tolist()
        shares.setdefault(group, {})[part] = [round(share, 6) for share in vector]
    return shares
