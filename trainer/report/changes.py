"""Works out the bars of the report's forest plots.

`overview` shows how each set has changed from the baseline, and `comparison` shows how it differs
between runs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..tracking.measure import LOSS, Measure, can_be_paired, value_of, within_budget
from ..tracking.record import SET_KINDS, Record, change
from ..tracking.verdicts import Change, judge
from ..validation.statistics import NO_SCORES, differences, estimate
from .forest import Bar, Forest, Forests
from .runs import Run, Series, all_series, measure_of


def overview(runs: Sequence[Run]) -> Forests:
    """Plots each set's change from the baseline, or the scores if no set has such a change."""
    signed = any(change(records[-1]) is not None for r in runs for records in r.series.values())
    rows = {
        series: [_latest(run, series, signed) for run in runs if series in run.series]
        for series in all_series(runs)
    }
    return _judged(runs, rows, signed=signed)


def _latest(run: Run, series: Series, signed: bool) -> Bar:
    record = run.series[series][-1]
    field = Measure.of(record).field
    score, before = record[field], run.baseline_value(series, record)
    # Beside sets that have changed, a change of exactly 0 from an earlier model is a result too.
    delta = record.get("delta") if run.lineage.baseline_from else change(record)
    if not signed or not math.isfinite(score):
        bar = Bar(run.name, before, score, score, *_limits(record, field))
    elif delta is None:
        baseline = "the baseline" if run.lineage.baseline_from else "step 0"
        bar = Bar(run.name, None, score, note=f"nothing to compare with {baseline}")
    else:
        bar = Bar(
            run.name, before, score, delta, *_limits(record, "delta"), change=Change.of(record)
        )
    is_old = record["step"] < run.last_round  # as for a set that was removed
    note = bar.note or (f"last scored at step {record['step']:,}" if is_old else "")
    return replace(
        bar,
        note="; ".join(filter(None, [note, record.get("note")])),
        has_interval=can_be_paired(record),
        budget=record.get("max_regression"),
        within_budget=within_budget(record),
        steered=series in run.steered,
    )


def _limits(record: Record, field: str) -> tuple[float | None, float | None]:
    return record.get(f"{field}_low"), record.get(f"{field}_high")


def comparison(reference: Run, others: Sequence[Run]) -> Forests:
    """Plots the score of each run in `others` minus that of `reference`, for each set.

    Each run's latest round is used, and the two runs' scores are paired document by document.
    """
    runs = [reference, *others]
    sets = [series for series in all_series(runs) if series[0] in (*SET_KINDS, "test")]
    return _judged(runs, {s: [_paired(reference, other, s) for other in others] for s in sets})


def _paired(reference: Run, other: Run, series: Series) -> Bar:
    old, new = reference.latest(series), other.latest(series)
    scores = other.name, value_of(old) if old else None, value_of(new) if new else None
    if old is None or new is None:
        return Bar(*scores, note=f"not scored in {other.name if old else reference.name}")
    measure = Measure.of(new)
    if old.get("tokenizer") != new.get("tokenizer"):
        way = "compare bits per byte, under Coverage" if measure == LOSS else "use heldout compare"
        return Bar(*scores, note=f"the tokenizers differ: {way}")
    if old.get("fingerprint") != new.get("fingerprint"):
        return Bar(*scores, note="the sets differ in content or seq_len")
    note = "" if old["step"] == new["step"] else f"step {new['step']:,} against {old['step']:,}"
    if not can_be_paired(new):
        difference = new[measure.field] - old[measure.field]
        note = "; ".join(filter(None, [note, new["note"]]))
        return Bar(*scores, difference, note=note, has_interval=False)
    before, after = reference.scores(old), other.scores(new)
    moved = differences(after.scores, before.scores) if before and after else NO_SCORES
    if (paired := estimate(moved)) is None:
        return Bar(*scores, note="no document was scored whole by both")
    low, high = paired.interval() or (None, None)
    judged_on = Change.in_measure(measure, paired.mean, paired.stderr, len(moved))
    return Bar(*scores, paired.mean, low, high, note, change=judged_on)


def _judged(runs: Sequence[Run], rows: dict[Series, list[Bar]], *, signed: bool = True) -> Forests:
    """Gives every bar its verdict, corrected for the number of bars in all the plots."""
    verdicts = iter(judge([bar.change for row in rows.values() for bar in row]))
    plots: dict[Measure, dict[Series, list[Bar]]] = {}
    for series, row in rows.items():
        plot = plots.setdefault(measure_of(runs, series).unfiltered(), {})
        plot[series] = [replace(bar, judgement=next(verdicts)) for bar in row]
    return Forests(Forest(plot, measure, signed=signed) for measure, plot in plots.items())
