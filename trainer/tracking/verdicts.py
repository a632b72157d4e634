"""Calls each of many changes better, worse or unclear, allowing for how many there are.

Of 500 sets that did not change, about 25 have a 95% interval that excludes zero. So the verdicts of
one table are given together, by Holm's method: if nothing changed, at most 5% of such tables have
any verdict, however the sets overlap. Each set's own interval is left as it is, so it may exclude
zero beside the verdict "unclear".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from scipy.special import ndtri, stdtridf, stdtrit

from .measure import LOSS, Measure, can_be_paired
from .record import Record, Verdict, change

FALSE_ALARM_RATE = 0.05  # the share of tables that may have a wrong verdict
# Of the documents' changes. This covers log-normal lengths (sigma 1) whose changes per token are as
# lopsided as an exponential; `scripts/simulate_verdicts.py` measures it.
SKEWNESS = 5.0


@dataclass(frozen=True)
class Change:
    """A paired difference in a loss or a metric, with the sign at which negative is better."""

    difference: float
    stderr: float | None  # None for a single document
    documents: float  # that were paired; for a group, the number that its stderr is worth
    may_tie: bool = False  # as a metric's changes do, which are often only -1, 0 or 1

    @classmethod
    def in_measure(
        cls, measure: Measure, difference: float, stderr: float | None, documents: float
    ) -> Self:
        """`difference` has the measure's own sign."""
        return cls(measure.badness(difference), stderr, documents, may_tie=measure != LOSS)

    @classmethod
    def of(cls, record: Record) -> Self | None:
        """Returns a set's or group's change from the baseline, or None if the record has none."""
        if (delta := change(record)) is None or not can_be_paired(record):
            return None
        stderr, low, high = (record.get(f"delta_{end}") for end in ("stderr", "low", "high"))
        documents: float = record.get("paired_documents") or record.get("documents") or 0
        if low is not None and high is not None:
            margin = (high - low) / 2
            if stderr is None:
                stderr = margin / float(stdtrit(documents - 1, 0.975))
            elif record["kind"] == "group" and margin > 0 and stderr > 0:
                # A group's degrees of freedom are not logged, but its interval reveals them.
                documents = min(documents, 1 + float(stdtridf(0.975, margin / stderr)))
        return cls.in_measure(Measure.of(record), delta, stderr, documents)

    @property
    def testable(self) -> bool:
        if self.stderr is None or not self.documents > 1:
            return False
        return math.isfinite(self.difference) and math.isfinite(self.stderr)


def judge(changes: Sequence[Change | None]) -> list[Verdict]:
    """Returns a verdict for each change. Pass all the changes that are shown together.

    A change that is None or cannot be tested is unclear, and does not count against the others.
    """
    verdicts: list[Verdict] = ["unclear"] * len(changes)
    undecided = {index: entry for index, entry in enumerate(changes) if entry and entry.testable}
    # Holm's method: the undecided changes share the rate, so each verdict lowers the others' bar.
    while undecided:
        rate = FALSE_ALARM_RATE / len(undecided)
        bars = {
            count: threshold(count, rate) for count in {c.documents for c in undecided.values()}
        }
        clear = [
            index
            for index, entry in undecided.items()
            if abs(entry.difference) > bars[entry.documents] * (entry.stderr or 0)
            # A few questions may all flip one way by chance, which leaves a standard error of 0.
            and not (entry.may_tie and 2 ** (1 - entry.documents) > rate)
        ]
        if not clear:
            break
        for index in clear:
            verdicts[index] = "better" if undecided.pop(index).difference < 0 else "worse"
    return verdicts


def threshold(documents: float, rate: float) -> float:
    """Returns how many standard errors an unchanged set exceeds with probability at most `rate`.

    Student's t alone is far too low in the tail. A few long or much-changed documents carry most of
    a set's variance, and a sample that lacks them is both off centre and too sure of itself. Its
    own skewness cannot reveal that, so the leading Cornish-Fisher term allows for a fixed one.
    """
    student, normal = -stdtrit(documents - 1, rate / 2), -ndtri(rate / 2)
    return float(student * (1 + SKEWNESS * normal / (3 * math.sqrt(documents))))
