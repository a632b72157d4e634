"""Finds the questions of a task that one model got right and another got wrong.

For a metric with values between right and wrong, such as F1, these are the questions whose value
changed, with the largest changes first.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..tracking.measure import Measure, can_be_paired
from ..tracking.record import change
from ..validation.documents import ScoredSet
from .runs import Run, Series

# The page's size is bounded: with many tasks, each lists fewer questions.
_EACH_WAY_IN_ALL, _FEWEST_EACH_WAY, _MOST_EACH_WAY = 1000, 5, 100


@dataclass
class Flip:
    document: int
    file: str | None
    line: int | None
    values: tuple[float, float]  # before and after, as are the answers
    answers: tuple[str | None, str | None]
    expected: str | None
    written: tuple[str | None, str | None]  # the answers before a filter took a part of them
    question: str = ""


@dataclass(frozen=True)
class Flips:
    worse: list[Flip]
    better: list[Flip]
    worse_count: int
    better_count: int
    paired: int
    is_binary: bool  # every value is 0 or 1


def flipped(before: ScoredSet, after: ScoredSet, measure: Measure, tasks: int) -> Flips:
    """Returns the questions whose value changed between two scorings of a task.

    `tasks` is how many share the page. The questions' own text is left for the caller to add.
    """
    documents, old_rows, new_rows = np.intersect1d(
        before.scores.document, after.scores.document, return_indices=True
    )
    old, new = before.scores.nats[old_rows], after.scores.nats[new_rows]
    with np.errstate(all="ignore"):
        badness = np.nan_to_num((new - old) * measure.badness(1), nan=np.inf)
    order = np.argsort(-np.abs(badness), kind="stable")
    worse, better = order[badness[order] > 0], order[badness[order] < 0]

    def flip(index: int) -> Flip:
        was, now = old_rows[index], new_rows[index]
        return Flip(
            int(documents[index]),
            after.files[now],
            after.lines[now],
            (float(old[index]), float(new[index])),
            (_text(before.answers, was), _text(after.answers, now)),
            _text(after.expected, now),
            (_text(before.written, was), _text(after.written, now)),
        )

    most = min(max(_EACH_WAY_IN_ALL // tasks, _FEWEST_EACH_WAY), _MOST_EACH_WAY)
    return Flips(
        [flip(index) for index in worse[:most]],
        [flip(index) for index in better[:most]],
        len(worse),
        len(better),
        len(documents),
        is_binary=bool(np.isin([old, new], (0, 1)).all()),
    )


def flips(run: Run) -> dict[Series, Flips]:
    """Returns the questions that flipped between the baseline and each task's latest round."""
    tasks = {series: records[-1] for series, records in run.series.items() if series[0] == "task"}
    found: dict[Series, Flips] = {}
    listed: list[tuple[str, Flip]] = []
    for series, record in tasks.items():
        after = run.scores(record) if change(record) is not None and can_be_paired(record) else None
        if after and (before := run.baseline_scores(after)):
            moved = found[series] = flipped(before, after, Measure.of(record), len(tasks))
            listed += [(after.fingerprint, flip) for flip in moved.worse + moved.better]
    # All the questions are in one file, which is read once.
    questions = run.documents.excerpts((fingerprint, flip.document) for fingerprint, flip in listed)
    for fingerprint, flip in listed:
        flip.question = questions.get((fingerprint, flip.document)) or ""
    return found


def _text(column: Sequence[str | None] | None, row: int) -> str | None:
    return column[row] if column else None
