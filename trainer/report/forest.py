"""Lays out forest plots: tables that draw estimates and intervals on a shared axis."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from ..tracking.measure import LOSS, Measure
from ..tracking.record import SET_KINDS, Verdict
from ..tracking.verdicts import Change
from .runs import Series

FEATURED = 12  # sets shown before the reader asks for the rest


@dataclass(frozen=True)
class Bar:
    """One run's estimate for one set: `value`, with its plain 95% interval from `low` to `high`."""

    run: str
    before: float | None
    after: float | None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    note: str = ""
    budget: float | None = None
    within_budget: bool | None = None  # None if there is no change to check against it
    steered: bool = False
    change: Change | None = None  # what the verdict is judged on
    judgement: Verdict = "unclear"  # corrected for the other bars of its section
    has_interval: bool = True  # False for a metric that is no mean over questions

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "unpaired"
        if not math.isfinite(self.value):
            return "non-finite"
        return self.judgement if self.has_interval else "no-interval"


class Forest:
    """The rows of a forest plot, and the axis that they share.

    Sets come first, from the most worsened to the most improved, then groups and the
    test set. `signed` says that the values are changes, not the scores themselves.
    """

    def __init__(
        self, rows: dict[Series, list[Bar]], measure: Measure = LOSS, *, signed: bool = True
    ) -> None:
        self.measure, self.signed = measure, signed
        self.rows = dict(sorted(rows.items(), key=lambda row: _rank(measure, *row)))
        self.sets = sets = [series for series in self.rows if series[0] in SET_KINDS]
        measured = [s for s in sets if any(bar.value is not None for bar in self.rows[s])]
        ranked = measured if len(measured) >= FEATURED else sets
        ends = {*ranked[: FEATURED // 2], *ranked[-FEATURED // 2 :]}
        budgeted = [s for s in sets if any(bar.budget is not None for bar in self.rows[s])]
        self.has_budgets = signed and bool(budgeted)
        budgeted.sort(key=lambda s: all(bar.within_budget is not False for bar in self.rows[s]))
        ends.update(budgeted[: FEATURED // 2])  # those over their budgets first
        for verdict in ("better", "worse"):  # a reader looks for the few that a headline counts
            called = [s for s in sets if any(bar.judgement == verdict for bar in self.rows[s])]
            ends.update(called if len(called) <= FEATURED // 2 else ())
        self.featured = [s for s in self.rows if s in ends or s[0] not in SET_KINDS]
        # The first set of each stretch of rows that start hidden, and the stretch's length.
        stretches = (
            list(s) for shown, s in groupby(self.rows, self.featured.__contains__) if not shown
        )
        self.gaps = {stretch[0]: len(stretch) for stretch in stretches}

        bars = [bar for row in rows.values() for bar in row]
        values = _finite(bar.value for bar in bars)
        # An interval from two or three documents can be huge, and would flatten every other row.
        reach = 2 * max(map(abs, values), default=0) or math.inf
        limits = _finite(x for bar in bars for x in (bar.low, bar.high, self.limit(bar)))
        extent = [0.0, *values, *(min(max(x, -reach), reach) for x in limits)]
        margin = 0.04 * (max(extent) - min(extent)) or 1.0
        self._left, self._right = min(extent) - margin, max(extent) + margin

    def percent(self, value: float) -> float:
        """Returns the position of `value` along the axis, from 0 to 100."""
        return round(min(max(100 * (value - self._left) / (self._right - self._left), 0), 100), 2)

    def limit(self, bar: Bar) -> float | None:
        """Returns the change at which the bar's budget is used up."""
        return None if bar.budget is None else self.measure.badness(bar.budget)


class Forests:
    """The plots of one section: one for each unit, since the rows of a plot share an axis."""

    def __init__(self, plots: Iterable[Forest]) -> None:
        self.plots = sorted(plots, key=lambda plot: plot.measure != LOSS)
        self.of_losses = [plot for plot in self.plots if plot.measure == LOSS]
        self.of_tasks = [plot for plot in self.plots if plot.measure != LOSS]
        self.rows = {series: bars for plot in self.plots for series, bars in plot.rows.items()}
        self.featured = [series for plot in self.plots for series in plot.featured]
        self.signed = any(plot.signed for plot in self.plots)
        self.has_budgets = any(plot.has_budgets for plot in self.plots)
        self.abridged = any(plot.gaps for plot in self.plots)
        bars = (bar for row in self.rows.values() for bar in row)
        self.judged = sum(1 for bar in bars if bar.change and bar.change.testable)

    def verdicts(self, run: str) -> Counter[str]:
        rows = (row for (kind, _), row in self.rows.items() if kind in SET_KINDS)
        return Counter(bar.verdict for row in rows for bar in row if bar.run == run)

    def budget_outcomes(self, run: str) -> Counter[bool | None]:
        bars = (bar for row in self.rows.values() for bar in row if bar.run == run)
        return Counter(bar.within_budget for bar in bars if bar.budget is not None)


def _rank(measure: Measure, series: Series, bars: Sequence[Bar]) -> tuple[bool, float]:
    values = [measure.badness(bar.value) for bar in bars if bar.value is not None]
    worst = max(
        (value if math.isfinite(value) else math.inf for value in values), default=-math.inf
    )
    return series[0] not in SET_KINDS, -worst


def _finite(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]
