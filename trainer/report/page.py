"""Writes `report.html`, a single file that embeds its data and its charting library."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from . import curves
from .budgets import budget_section
from .forest import comparison, overview
from .marks import marks
from .movers import movers
from .rendering import write_page
from .runs import Run, load_runs

_SLATE = 7  # the index of slate grey in report.css's palette, for sets that are not featured


def write_report(run_dirs: Sequence[Path], *, writer: str = "") -> Path:
    """Writes a report into the first run's folder, comparing any other runs with that one.

    A process that may write the report while the trainer does must name itself in `writer`.
    """
    path = run_dirs[0] / "report.html"
    write_page(path, "report.html", _contents(load_runs(run_dirs)), writer)
    return path


def _contents(runs: Sequence[Run]) -> dict[str, object]:
    forest = overview(runs)
    between = comparison(runs[0], runs[1:]) if len(runs) > 1 else None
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
    return {
        "runs": runs,
        "names": [run.name for run in runs],
        "forest": forest,
        "comparison": between if between and between.rows else None,
        "abridged": bool(forest.gaps or (between and between.gaps)),
        "has_overlay": any(
            kind == "validation" and len(records) > 1
            for run in runs
            for (kind, _), records in run.series.items()
        ),
        "colours": colours,
        "per_set": per_set,
        "training": curves.training_curves(runs),
        "shares": curves.share_curves(runs),
        "budgets": budget_section(runs, forest),
        "marks": marks(runs),
        "movers": movers(runs[0]),
        "plotly": plotly.read_text(encoding="utf-8"),
    }
