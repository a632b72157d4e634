"""Works out each source's share of the blend at every update.

Train records give the shares, but only every `log_interval` steps. The shares change only at a
blend or steering record, so those say exactly where each value began. If no train record falls
between two of them, the shares in between are worked out from the records themselves.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from ..tracking.record import Record, source_shares


class ShareHistory:
    """The shares as a step function: `changes[S]` holds from the update after step S."""

    def __init__(self, train: Sequence[Record], decisions: Sequence[Record]) -> None:
        """`decisions` are the run's blend and steering records, in the order that it wrote them."""
        self.end: int = max((record["step"] for record in [*train, *decisions]), default=0)
        # A run may have begun under a version that did not record shares.
        start = max((record["step"] for record in train if not source_shares(record)), default=0)
        held = _forwards([record for record in train if record["step"] > start], decisions, start)
        held = _backwards(held, decisions, start) | held
        self.changes = {step: held[step] for step in sorted(held) if step < self.end}
        self.sources = list(dict.fromkeys(name for at in self.changes.values() for name in at))

    def of(self, source: str) -> list[tuple[int, float]]:
        """Returns (step, share) wherever the source's share changed, and at the end of the run."""
        points: list[tuple[int, float]] = []
        for step, shares in self.changes.items():
            if not points or shares.get(source, 0.0) != points[-1][1]:
                points.append((step, shares.get(source, 0.0)))
        return [*points, (self.end, points[-1][1])]

    def mean(self, source: str) -> float:
        points = self.of(source)
        area = sum(share * (until - step) for (step, share), (until, _) in pairwise(points))
        return area / (self.end - points[0][0])


def _forwards(
    train: Sequence[Record], decisions: Sequence[Record], start: int
) -> dict[int, dict[str, float]]:
    held: dict[int, dict[str, float]] = {}
    shares: dict[str, float] = {}
    steered: set[str] = set()
    unconfirmed: int | None = start  # the latest change that no train record has followed yet
    # The sort is stable, so a step's update comes before the decisions that were made after it.
    for record in sorted([*train, *decisions], key=lambda record: record["step"]):
        step = record["step"]
        if record["kind"] == "train":
            if unconfirmed is not None or source_shares(record) != shares:
                shares = source_shares(record)
                held[step - 1 if unconfirmed is None else unconfirmed] = shares
            unconfirmed = None
            continue
        unconfirmed = step
        if record["kind"] == "blend":
            held[step] = shares = source_shares(record)
        elif shares:
            steered.add(record["source"])
            fixed = {name: shares[name] for name in steered if name in shares}
            held[step] = shares = _rescaled(shares, fixed | {record["source"]: record["weight"]})
    return held


def _backwards(
    held: Mapping[int, dict[str, float]], decisions: Sequence[Record], start: int
) -> dict[int, dict[str, float]]:
    """Undoes the steering that came before the first train record, to give the earliest shares."""
    if not held:
        return {}
    first = min(held)
    shares, earlier = held[first], {}
    steps = sorted({start, *(r["step"] for r in decisions if start < r["step"] <= first)})
    for before, step in reversed(list(pairwise(steps))):
        made = [record for record in decisions if record["step"] == step]
        if any(record["kind"] == "blend" for record in made):
            break  # a blend record does not say what it replaced
        previous = {record["source"]: record["previous_weight"] for record in reversed(made)}
        earlier[before] = shares = _rescaled(shares, previous)
    return earlier


def _rescaled(shares: Mapping[str, float], fixed: Mapping[str, float]) -> dict[str, float]:
    """Sets the `fixed` shares, and divides the rest among the other sources as before."""
    others = sum(share for name, share in shares.items() if name not in fixed)
    scale = max(0.0, 1 - sum(fixed.values())) / others if others else 0.0
    return {name: share * scale for name, share in shares.items()} | dict(fixed)
