"""Builds the report's forest plots: tables that draw estimates and intervals on a shared axis.

`overview` shows how each set's loss has changed from the baseline, and `comparison` shows how it
differs between runs.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from ..tracking.record import Record, Verdict, change, within_budget
from ..tracking.verdicts import Change, judge
from ..validation.statistics import NO_SCORES, differences, estimate
from .runs import Run, Series, all_series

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
    judgement: Verdict = "unclear"  # corrected for the other bars of its table

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "unpaired"
        return self.judgement if math.isfinite(self.value) else "non-finite"


class Forest:
    """The rows of a forest plot, and the axis that they share.

    Validation sets come first, from the most worsened to the most improved, then groups and the
    test set. `signed` says that the values are changes in loss, not the losses themselves.
    """

    def __init__(self, rows: dict[Series, list[Bar]], *, signed: bool = True) -> None:
        self.signed = signed
        self.rows = dict(sorted(rows.items(), key=lambda row: _rank(*row)))
        sets = [series for series in self.rows if series[0] == "validation"]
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
        self.featured = [s for s in self.rows if s in ends or s[0] != "validation"]
        # The first set of each stretch of rows that start hidden, and the stretch's length.
        stretches = (
            list(s) for shown, s in groupby(self.rows, self.featured.__contains__) if not shown
        )
        self.gaps = {stretch[0]: len(stretch) for stretch in stretches}

        bars = [bar for row in rows.values() for bar in row]
        self.judged = sum(1 for bar in bars if bar.change and bar.change.testable)
        values = _finite(bar.value for bar in bars)
        # An interval from two or three documents can be huge, and would flatten every other row.
        reach = 2 * max(map(abs, values), default=0) or math.inf
        limits = _finite(x for bar in bars for x in (bar.low, bar.high, bar.budget))
        extent = [0.0, *values, *(min(max(x, -reach), reach) for x in limits)]
        margin = 0.04 * (max(extent) - min(extent)) or 1.0
        self._left, self._right = min(extent) - margin, max(extent) + margin

    def percent(self, value: float) -> float:
        """Returns the position of `value` along the axis, from 0 to 100."""
        return round(min(max(100 * (value - self._left) / (self._right - self._left), 0), 100), 2)

    def verdicts(self, run: str) -> Counter[str]:
        rows = (row for (kind, _), row in self.rows.items() if kind == "validation")
        return Counter(bar.verdict for row in rows for bar in row if bar.run == run)

    def budget_outcomes(self, run: str) -> Counter[bool | None]:
        bars = (bar for row in self.rows.values() for bar in row if bar.run == run)
        return Counter(bar.within_budget for bar in bars if bar.budget is not None)


def overview(runs: Sequence[Run]) -> Forest:
    """Plots each set's change from the baseline, or the losses if no set has such a change."""
    signed = any(change(records[-1]) is not None for r in runs for records in r.series.values())
    rows = {
        series: [_latest(run, series, signed) for run in runs if series in run.series]
        for series in all_series(runs)
    }
    return Forest(_judged(rows), signed=signed)


def _latest(run: Run, series: Series, signed: bool) -> Bar:
    record = run.series[series][-1]
    loss, before = record["loss"], run.baseline_loss(series, record)
    # Beside sets that have changed, a change of exactly 0 from an earlier model is a result too.
    delta = record.get("delta") if run.lineage.baseline_from else change(record)
    if not signed or not math.isfinite(loss):
        bar = Bar(run.name, before, loss, loss, *_limits(record, "loss"))
    elif delta is None:
        baseline = "the baseline" if run.lineage.baseline_from else "step 0"
        bar = Bar(run.name, None, loss, note=f"nothing to compare with {baseline}")
    else:
        bar = Bar(
            run.name, before, loss, delta, *_limits(record, "delta"), change=Change.of(record)
        )
    is_old = record["step"] < run.last_round  # as for a set that was removed
    return replace(
        bar,
        note=bar.note or (f"last scored at step {record['step']:,}" if is_old else ""),
        budget=record.get("max_regression"),
        within_budget=within_budget(record),
        steered=series in run.steered,
    )


def _limits(record: Record, field: str) -> tuple[float | None, float | None]:
    return record.get(f"{field}_low"), record.get(f"{field}_high")


def comparison(reference: Run, others: Sequence[Run]) -> Forest:
    """Plots the loss of each run in `others` minus the loss of `reference`, for each set.

    Each run's latest round is used, and the two runs' scores are paired document by document.
    """
    sets = [series for series in all_series([reference, *others]) if series[0] != "group"]
    return Forest(_judged({s: [_paired(reference, other, s) for other in others] for s in sets}))


def _paired(reference: Run, other: Run, series: Series) -> Bar:
    old, new = reference.latest(series), other.latest(series)
    losses = other.name, old["loss"] if old else None, new["loss"] if new else None
    if old is None or new is None:
        return Bar(*losses, note=f"not scored in {other.name if old else reference.name}")
    if old.get("tokenizer") != new.get("tokenizer"):
        return Bar(*losses, note="the tokenizers differ: compare bits per byte, under Coverage")
    if old.get("fingerprint") != new.get("fingerprint"):
        return Bar(*losses, note="the sets differ in content or seq_len")
    before, after = reference.scores(old), other.scores(new)
    moved = differences(after.scores, before.scores) if before and after else NO_SCORES
    if (paired := estimate(moved)) is None:
        return Bar(*losses, note="no document was scored whole by both")
    note = "" if old["step"] == new["step"] else f"step {new['step']:,} against {old['step']:,}"
    low, high = paired.interval() or (None, None)
    return Bar(
        *losses, paired.mean, low, high, note, change=Change(paired.mean, paired.stderr, len(moved))
    )


def _judged(rows: dict[Series, list[Bar]]) -> dict[Series, list[Bar]]:
    """Gives every bar of a table its verdict, corrected for the number of bars."""
    verdicts = iter(judge([bar.change for row in rows.values() for bar in row]))
    return {s: [replace(bar, judgement=next(verdicts)) for bar in row] for s, row in rows.items()}


def _rank(series: Series, bars: Sequence[Bar]) -> tuple[bool, float]:
    values = [bar.value for bar in bars if bar.value is not None]
    worst = max(
        (value if math.isfinite(value) else math.inf for value in values), default=-math.inf
    )
    return series[0] != "validation", -worst


def _finite(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]
