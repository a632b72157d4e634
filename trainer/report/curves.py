"""Computes the points of each chart, as JSON values for `report.js` to draw."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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


def overlay(runs: Sequence[Run], colours: Mapping[Series, int], field: str) -> list[Curve]:
    return [
        curve | {"name": series[1] if len(runs) == 1 else f"{series[1]} · {curve['name']}"}
        for series, colour in colours.items()
        for curve in set_curves(runs, series, field, colour)
    ]


def training_curves(runs: Sequence[Run]) -> dict[str, list[Curve]]:
    trained = [(index, run) for index, run in enumerate(runs) if run.train]
    return {
        title: [{"name": run.name, "colour": i, **_thinned(run.train, field)} for i, run in trained]
        for field, title in _TRAINING.items()
        if trained
    }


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
