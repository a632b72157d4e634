"""Finds the documents whose loss changed most between the baseline and a set's latest round."""

from dataclasses import dataclass

import numpy as np

from ..tracking.record import change
from ..validation.statistics import differences
from .runs import Run, Series

_EACH_WAY = 3
_LONGEST_EXCERPT = 280


@dataclass
class Mover:
    key: tuple[str, int]  # the set's fingerprint and the document's index
    change: float  # nats per target
    targets: int
    file: str | None
    line: int | None
    excerpt: str | None = None


@dataclass(frozen=True)
class Movers:
    rose: list[Mover]
    fell: list[Mover]
    rose_count: int
    fell_count: int


def movers(run: Run) -> dict[Series, Movers]:
    found = {series: moved for series in run.series if (moved := _of_set(run, series))}
    shown = [mover for moved in found.values() for mover in moved.rose + moved.fell]
    excerpts = run.documents.excerpts(mover.key for mover in shown)
    for mover in shown:
        if text := excerpts.get(mover.key):
            mover.excerpt = text[:_LONGEST_EXCERPT]
    return found


def _of_set(run: Run, series: Series) -> Movers | None:
    latest = run.series[series][-1]
    after = run.scores(latest) if change(latest) is not None else None
    before = run.baseline_scores(after) if after else None
    if before is None or after is None:
        return None
    moved = differences(after.scores, before.scores)
    # A document with no targets has not moved.
    changes = moved.nats / np.maximum(moved.targets, 1)
    order = np.argsort(changes, kind="stable")  # NaN sorts last, with the rises
    fell, rose = order[changes[order] < 0], order[~(changes[order] <= 0)][::-1]

    def mover(index: int) -> Mover:
        document = int(moved.document[index])
        row = int(np.argmax(after.scores.document == document))
        size = float(changes[index]), int(moved.targets[index])
        return Mover((after.fingerprint, document), *size, after.files[row], after.lines[row])

    most_risen, most_fallen = ([mover(i) for i in side[:_EACH_WAY]] for side in (rose, fell))
    return Movers(most_risen, most_fallen, len(rose), len(fell))
