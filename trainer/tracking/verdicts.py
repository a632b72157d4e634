"""Calls each of many changes in loss better, worse or unclear, allowing for how many there are.

Of 500 sets that did not change, about 25 have a 95% interval that excludes zero. So the verdicts of
one table are given together, by Holm's method: if nothing changed, at most 5% of such tables have
any verdict, however the sets overlap. Each set's own interval is left as it is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from scipy.special import stdtr, stdtridf, stdtrit

from .record import Record, Verdict, change

FALSE_ALARM_RATE = 0.05  # the share of tables that may have a wrong verdict


@dataclass(frozen=True)
class Change:
    """A paired difference in loss. Negative is better."""

    difference: float
    stderr: float | None  # None for a single document
    documents: float  # that were paired; for a group, the number that its stderr is worth

    @classmethod
    def of(cls, record: Record) -> Self | None:
        """Returns a set's or group's change from the baseline, or None if the record has none."""
        if (delta := change(record)) is None:
            return None
        stderr, low, high = (record.get(f"delta_{end}") for end in ("stderr", "low", "high"))
        documents = record.get("paired_documents", record.get("documents", 0))
        if low is not None and high is not None:
            margin = (high - low) / 2
            if stderr is None:
                stderr = margin / float(stdtrit(documents - 1, 0.975))
            elif record["kind"] == "group" and margin > 0 and stderr > 0:
                # A group's degrees of freedom are not logged, but its interval reveals them.
                documents = min(documents, 1 + float(stdtridf(0.975, margin / stderr)))
        return cls(delta, stderr, documents)

    def p_value(self) -> float | None:
        """Returns the two-sided p-value, or None if the change cannot be tested."""
        if self.stderr is None or not self.documents > 1:
            return None
        if not (math.isfinite(self.difference) and math.isfinite(self.stderr)):
            return None
        if self.stderr == 0:
            return float(self.difference == 0)
        return 2 * float(stdtr(self.documents - 1, -abs(self.difference) / self.stderr))


def judge(changes: Sequence[Change | None]) -> list[Verdict]:
    """Returns a verdict for each change. Pass all the changes that are shown together.

    A change that is None or cannot be tested is unclear, and does not count against the others.
    """
    tested = [
        (p_value, index, entry.difference)
        for index, entry in enumerate(changes)
        if entry and (p_value := entry.p_value()) is not None
    ]
    verdicts: list[Verdict] = ["unclear"] * len(changes)
    for passed, (p_value, index, difference) in enumerate(sorted(tested)):
        if p_value * (len(tested) - passed) > FALSE_ALARM_RATE:
            break
        verdicts[index] = "better" if difference < 0 else "worse"
    return verdicts
