"""Writes `report.html`, a single file that embeds its data and its charting library."""

import math
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2

from ...checkpointing.atomic import replacing
from . import curves
from .budgets import budget_section
from .forest import comparison, overview
from .marks import marks
from .movers import movers
from .runs import Run, load_runs

_SLATE = 7  # the index of slate grey in report.css's palette, for sets that are not featured


def write_report(run_dirs: Sequence[Path], *, writer: str = "") -> Path:
    """Writes a report into the first run's folder, comparing any other runs with that one.

    A process that may write the report while the trainer does must name itself in `writer`.
    """
    page = _render(load_runs(run_dirs))
    path = run_dirs[0] / "report.html"
    with replacing(path, writer) as file:
        file.write(page.encode(errors="replace"))
    return path


def _render(runs: Sequence[Run]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    environment.tests["finite"] = lambda value: value is not None and math.isfinite(value)

    forest = overview(runs)
    featured = [series for series in forest.featured if series[0] == "validation"]
    colours = {series: colour for colour, series in enumerate(featured)}
    per_set = {
        series: {
            field: curves.set_curves(runs, series, field, colours.get(series, _SLATE))
            + curves.budget_lines(runs, series, field)
            for field in ("loss", "delta")
        }
        for series in forest.rows
        if series[0] != "test"
    }
    plotly = resources.files("plotly") / "package_data" / "plotly.min.js"
    return environment.get_template("report.html").render(
        runs=runs,
        forest=forest,
        comparison=comparison(runs[0], runs[1:]) if len(runs) > 1 else None,
        overlay=curves.overlay(runs, colours, "delta" if forest.signed else "loss"),
        overlay_colours=colours,
        per_set=per_set,
        training=curves.training_curves(runs),
        shares=curves.share_curves(runs),
        budgets=budget_section(runs, forest),
        marks=marks(runs),
        movers=movers(runs[0]),
        plotly=plotly.read_text(encoding="utf-8"),
    )


def _number(value: float | None, spec: str = ".4f") -> str:
    if value is None or isinstance(value, jinja2.Undefined):
        return "–"
    if math.isnan(value):
        return "NaN"
    if spec.endswith("f") and (abs(value) >= 1e6 or 0 < abs(value) < 5e-5):
        spec = spec.partition(".")[0] + ".1e"
    return format(value, spec).replace("-", "−")
