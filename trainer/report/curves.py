"""Computes the points of each chart, as JSON values for `charts.js` to draw."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ..tracking.measure import Measure
from ..tracking.record import Record
from .runs import Run, Series

Curve = dict[str, Any]

_MOST_POINTS = 1000
_TRAINING = {
    "loss": "Loss",
    "tokens_per_second": "Tokens per second",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}


def set_curves(runs: Sequence[Run], series: Series, field: str, colour: int) -> list[Curve]:
    """Returns the curve of one set's `field` for each run that scored the set.

    The colour identifies the set and the dash pattern identifies the run, in every validation
    chart.
    """
    return [
        {"name": run.name, "colour": colour, "dash": dash, **_banded(run.series[series], field)}
        for dash, run in enumerate(runs)
        if series in run.series
    ]


def run_curves(runs: Sequence[Run], series: Series, field: str) -> list[Curve]:
    """Like `set_curves`, but the colour identifies the run, as it does in the chart of shares."""
    return [c | {"colour": c["dash"], "dash": 0} for c in set_curves(runs, series, field, 0)]


def budget_lines(runs: Sequence[Run], series: Series, field: str) -> list[Curve]:
    """Returns a set's budget as a limit on `field`, its change or score. Equal lines merge."""
    lines: dict[object, tuple[list[str], dict[int, float | None]]] = {}
    for run in runs:
        limits = {r["step"]: _limit(run, series, r, field) for r in run.series.get(series, [])}
        levels = set(limits.values())
        if levels - {None}:
            shape = levels.pop() if len(levels) == 1 else tuple(limits.items())
            names, points = lines.setdefault(shape, ([], {}))
            names.append(run.name)
            points.update(limits)
    return [
        _stairs(sorted(points.items()))
        | {"name": "budget" if len(lines) == 1 else f"budget · {', '.join(names)}"}
        | {"budget": True, "dash": index}
        for index, (names, points) in enumerate(lines.values())
    ]


def share_curves(runs: Sequence[Run], only: Sequence[str] = ()) -> list[Curve]:
    """Returns each source's share in each run, or nothing if no run has a blend.

    A source named in `only` is drawn for every run, at 0 in a run that does not have it.
    """
    if all(len(run.shares.sources) < 2 for run in runs):
        return []
    sources = list(only or dict.fromkeys(name for run in runs for name in run.shares.sources))

    def style(run: Run, source: str) -> Curve:
        if len(runs) == 1:
            return {"name": source, "colour": sources.index(source)}
        name = run.name if len(sources) == 1 else f"{source} · {run.name}"
        return {"name": name, "colour": runs.index(run), "dash": sources.index(source)}

    return [
        style(run, source) | _stairs(run.shares.of(source))
        for run in runs
        if run.shares.changes
        for source in only or run.shares.sources
    ]


def training_curves(runs: Sequence[Run]) -> dict[str, list[Curve]]:
    trained = [(index, run) for index, run in enumerate(runs) if run.train]
    return {
        title: [{"name": run.name, "colour": i, **_training(run, field)} for i, run in trained]
        for field, title in _TRAINING.items()
        if trained
    }


def _training(run: Run, field: str) -> Curve:
    if field not in ("loss", "grad_norm"):
        return _thinned(run.train, field)
    totals = pairwise([0, *(record.get("skipped", 0) for record in run.train)])
    skips = {r["step"]: new - old for r, (old, new) in zip(run.train, totals, strict=True)}
    # A skipped update did no harm, so its NaN is marked as a skip and not as a broken run.
    kept = [r for r in run.train if skips[r["step"]] <= 0 or math.isfinite(r.get(field) or 0)]
    steps = [step for step, count in skips.items() if count > 0]
    width = max(1, math.ceil(len(steps) / _MOST_POINTS))
    groups = [steps[start : start + width] for start in range(0, len(steps), width)]
    skipped = [[group[-1], sum(skips[step] for step in group)] for group in groups]
    return _thinned(kept, field) | {"skipped": skipped}


def _limit(run: Run, series: Series, record: Record, field: str) -> float | None:
    if record.get("max_regression") is None:
        return None
    start = 0.0 if field == "delta" else run.baseline_value(series, record)
    allowed = Measure.of(record).badness(record["max_regression"])
    return None if start is None else _plottable(start + allowed)


def _stairs(points: Sequence[tuple[int, float | None]]) -> Curve:
    """Returns a curve that holds each value until the next point."""
    x, y = [step for step, _ in points], [_plottable(value) for _, value in points]
    return {"x": x, "y": y, "stairs": True, "nonFinite": []}


def _banded(records: Sequence[Record], field: str) -> Curve:
    columns = {"y": field, "low": f"{field}_low", "high": f"{field}_high"}
    return {
        "x": [record["step"] for record in records],
        **{name: [_plottable(r.get(source)) for r in records] for name, source in columns.items()},
        "nonFinite": [r["step"] for r in records if not math.isfinite(r.get(field) or 0)],
    }


def _thinned(records: Sequence[Record], field: str) -> Curve:
    """Returns a curve of at most `_MOST_POINTS` points, each the mean of consecutive records.

    The band shows the minimum and maximum behind each mean, so that a spike stays visible.
    """
    known = [record for record in records if record.get(field) is not None]
    steps = np.array([record["step"] for record in known], dtype=np.int64)
    values = np.array([record[field] for record in known], dtype=np.float64)
    width = max(1, math.ceil(len(known) / _MOST_POINTS))
    starts = np.arange(0, len(known), width)
    ends = np.minimum(starts + width, len(known))
    with np.errstate(all="ignore"):
        means = np.add.reduceat(values, starts) / (ends - starts)
    x = steps[ends - 1]
    curve = {"x": x.tolist(), "nonFinite": x[~np.isfinite(means)].tolist()}
    columns = {"y": means}
    if width > 1:
        columns["low"] = np.minimum.reduceat(values, starts)
        columns["high"] = np.maximum.reduceat(values, starts)
    return curve | {name: list(map(_plottable, column)) for name, column in columns.items()}


def _plottable(value: float | None) -> float | None:
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None
