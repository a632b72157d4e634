"""Finds the documents whose loss changed most, in either direction."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..tracking.measure import LOSS, Measure
from ..tracking.record import Record, change
from ..validation.documents import ScoredSet
from ..validation.statistics import DocumentScores, differences
from .runs import Run, Series

_EACH_WAY = 3
_LONGEST_EXCERPT = 280


@dataclass
class Mover:
    document: int
    change: float  # per target
    targets: int
    file: str | None
    line: int | None
    excerpt: str


@dataclass(frozen=True)
class Movers:
    rose: list[Mover]
    fell: list[Mover]
    rose_count: int
    fell_count: int


def most_moved(
    moved: DocumentScores, describe: Callable[[int], tuple[str | None, int | None, str]]
) -> Movers:
    """Returns the few documents whose loss rose most, and those whose loss fell most.

    `moved` has each document's change, and `describe` gives its file, line and excerpt.
    """
    # A document with no targets has not moved.
    changes = moved.nats / np.maximum(moved.targets, 1)
    order = np.argsort(changes, kind="stable")  # NaN sorts last, with the rises
    fell, rose = order[changes[order] < 0], order[~(changes[order] <= 0)][::-1]

    def mover(index: int) -> Mover:
        document = int(moved.document[index])
        file, line, text = describe(document)
        size = float(changes[index]), int(moved.targets[index])
        return Mover(document, *size, file, line, text[:_LONGEST_EXCERPT])

    most_risen, most_fallen = ([mover(i) for i in side[:_EACH_WAY]] for side in (rose, fell))
    return Movers(most_risen, most_fallen, len(rose), len(fell))


def movers(run: Run) -> dict[Series, Movers]:
    """Returns the documents that moved most between the baseline and each set's latest round."""
    found: dict[Series, Movers] = {}
    shown: list[tuple[str, Mover]] = []
    for series, records in run.series.items():
        after = run.scores(records[-1]) if _has_moved(records[-1]) else None
        if after and (before := run.baseline_scores(after)):
            moved = found[series] = _since(before, after)
            shown += [(after.fingerprint, mover) for mover in moved.rose + moved.fell]
    # All the excerpts are in one file, which is read once.
    excerpts = run.documents.excerpts((fingerprint, mover.document) for fingerprint, mover in shown)
    for fingerprint, mover in shown:
        mover.excerpt = (excerpts.get((fingerprint, mover.document)) or "")[:_LONGEST_EXCERPT]
    return found


def _has_moved(record: Record) -> bool:
    return Measure.of(record) == LOSS and change(record) is not None


def _since(before: ScoredSet, after: ScoredSet) -> Movers:
    def describe(document: int) -> tuple[str | None, int | None, str]:
        row = int(np.argmax(after.scores.document == document))
        return after.files[row], after.lines[row], ""

    return most_moved(differences(after.scores, before.scores), describe)
