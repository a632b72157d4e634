"""Measures how often a table of verdicts is wrong, and how often it finds a real change.

    python scripts/simulate_verdicts.py [REPORTS]

It prints the tables in docs/validation.md. Each simulated report has sets of documents, whose
changes in loss go through the same estimate and the same `judge` as a run's.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr

from heldout.trainer.tracking.verdicts import Change, judge

Floats = NDArray[np.float64]
Draw = Callable[[np.random.Generator, tuple[int, ...]], Floats]

# How a document's change per token varies about its set's. Each has mean 0 and variance 1.
SHAPES: dict[str, Draw] = {
    "normal": lambda rng, size: rng.standard_normal(size),
    "heavy-tailed": lambda rng, size: rng.standard_t(3, size) / np.sqrt(3),
    "skewed": lambda rng, size: rng.standard_exponential(size) - 1,
    "rare": lambda rng, size: ((rng.random(size) < 0.05) - 0.05) / np.sqrt(0.05 * 0.95),
}
MEDIAN_LENGTH = 250
TOKEN_NOISE = 5.0  # a single token's change varies this many times as much as a document's mean
MIXED = (2, 5, 30, 200)


@dataclass(frozen=True)
class Case:
    documents: tuple[int, ...]  # the sets take these sizes in turn
    shape: str = "normal"
    length_sigma: float = 1.0  # of the log-normal lengths
    overlap: bool = False  # each set shares four fifths of its documents with the next of its size

    def describe(self) -> str:
        lengths = f"sigma {self.length_sigma:g}" if self.length_sigma else "equal"
        sizes = ", ".join(f"{count:,}" for count in self.documents)
        return f"{sizes}{' (overlapping)' * self.overlap} | {lengths} | {self.shape}"


def reports(
    case: Case, sets: int, count: int, shifts: Floats | None = None
) -> Iterator[list[Change]]:
    """Yields each report's changes. `shifts` are the sets' true changes per token, by default 0."""
    rng = np.random.default_rng([sets, *case.documents])
    sizes = np.resize(case.documents, sets)
    for _ in range(count):
        means, stderrs = np.empty(sets), np.empty(sets)
        for size in np.unique(sizes):
            chosen = sizes == size
            means[chosen], stderrs[chosen] = estimates(*documents(case, rng, chosen.sum(), size))
        if shifts is not None:  # moving every token alike leaves the standard error as it is
            means += shifts
        yield list(map(Change, means.tolist(), stderrs.tolist(), sizes.tolist()))


def documents(case: Case, rng: np.random.Generator, sets: int, size: int) -> tuple[Floats, Floats]:
    """Returns each document's summed change and its length, both [sets, size]."""
    stride = max(1, size // 5) if case.overlap else size
    pool = ((sets - 1) * stride + size,)
    lengths = np.ceil(MEDIAN_LENGTH * np.exp(case.length_sigma * rng.standard_normal(pool)))
    nats = lengths * SHAPES[case.shape](rng, pool)
    nats += TOKEN_NOISE * np.sqrt(lengths) * rng.standard_normal(pool)
    members = stride * np.arange(sets)[:, None] + np.arange(size)
    return nats[members], lengths[members]


def estimates(nats: Floats, lengths: Floats) -> tuple[Floats, Floats]:
    """The mean and standard error of `statistics.estimate`, for many sets at once."""
    size, totals = nats.shape[1], lengths.sum(axis=1)
    means = nats.sum(axis=1) / totals
    spread = np.square(nats - means[:, None] * lengths).sum(axis=1)
    return means, np.sqrt(spread * size / (size - 1)) / totals


def false_alarms(case: Case, sets: int, count: int) -> tuple[float, float]:
    """Returns the share of reports with any verdict: by `judge`, and by Holm on Student's t."""
    ours = plain = 0
    for changes in reports(case, sets, count):
        ours += set(judge(changes)) != {"unclear"}
        means, stderrs, sizes = np.array([(c.difference, c.stderr, c.documents) for c in changes]).T
        plain += 2 * stdtr(sizes - 1, -np.abs(means) / stderrs).min() * sets <= 0.05
    return ours / count, plain / count


def found(case: Case, sets: int, shift: float, count: int) -> float:
    """Returns how often a set that got worse by `shift` is called worse. One set in 20 did."""
    changed = np.arange(sets) % 20 == 0
    verdicts = np.array([judge(report) for report in reports(case, sets, count, shift * changed)])
    return float((verdicts[:, changed] == "worse").mean())


def main(count: int) -> None:
    print("| Documents | Lengths | Changes | 1 set | 5 | 20 | 500 | 500, Student's t alone |")
    print("|---|---|---|---|---|---|---|---|")
    for case in (
        Case((30,), length_sigma=0),
        Case((30,)),
        Case((30,), "heavy-tailed"),
        *(Case((size,), "skewed") for size in (2, 5, 10, 30, 200, 1000)),
        Case(MIXED, "skewed"),
        Case((30,), "skewed", overlap=True),
        Case((30,), length_sigma=1.5),
        Case((30,), "rare"),
    ):
        rates = [false_alarms(case, sets, count) for sets in (1, 5, 20, 500)]
        cells = [*(ours for ours, _ in rates), rates[-1][1]]
        print(f"| {case.describe()} | {' | '.join(f'{c:.1%}' for c in cells)} |", flush=True)

    shifts = (0.25, 0.5, 1, 2, 4, 8)
    print(f"\n| Documents | Sets | {' | '.join(map(str, shifts))} |")
    print("|---" * (2 + len(shifts)) + "|")
    for size in (5, 30, 200, 1000):
        for sets in (1, 20, 500):
            repeats = count // 4 if sets < 500 else count // 100
            shares = [found(Case((size,)), sets, shift, repeats) for shift in shifts]
            print(f"| {size:,} | {sets} | {' | '.join(f'{s:.0%}' for s in shares)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4000)
