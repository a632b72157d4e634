"""Writes `report.html`, a single file that embeds its data and its charting library."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from ..tracking.measure import LOSS
from . import curves
from .budgets import budget_section
from .changes import comparison, overview
from .flips import flips
from .forest import Forest
from .marks import marks
from .movers import movers
from .rendering import write_page
from .runs import Run, load_runs
from .samples import answers_by_prompt

_SLATE = 7  # the index of slate grey in report.css's palette, for sets that are not featured


def write_report(run_dirs: Sequence[Path], *, writer: str = "", whole: bool = False) -> Path:
    """Writes a report into the first run's folder, comparing any other runs with that one.

    A process that may write the report while the trainer does must name itself in `writer`.
    Unless `whole`, a long log's curves are drawn from a selection of its records.
    """
    path = run_dirs[0] / "report.html"
    write_page(path, "report.html", _contents(load_runs(run_dirs, whole=whole)), writer)
    return path


def _contents(runs: Sequence[Run]) -> dict[str, object]:
    changes = overview(runs)
    between = comparison(runs[0], runs[1:]) if len(runs) > 1 else None
    colours = {
        series: colour
        for plot in changes.plots
        for colour, series in enumerate(s for s in plot.featured if s in plot.sets)
    }
    per_set = {
        series: {
            shown: curves.set_curves(runs, series, field, colours.get(series, _SLATE))
            + curves.budget_lines(runs, series, field)
            for shown, field in {"score": plot.measure.field, "delta": "delta"}.items()
        }
        for plot in changes.plots
        for series in plot.rows
        if series[0] != "test"
    }
    return {
        "runs": runs,
        "names": [run.name for run in runs],
        "overview": changes,
        "comparison": between if between and between.rows else None,
        "abridged": changes.abridged or bool(between and between.abridged),
        "overlaid": [plot for plot in changes.plots if _has_overlay(runs, plot)],
        "plot_of": {series: plot for plot in changes.plots for series in plot.rows},
        "colours": colours,
        "per_set": per_set,
        "training": curves.training_curves(runs),
        "shares": curves.share_curves(runs),
        "budgets": budget_section(runs, changes),
        "marks": marks(runs),
        "movers": movers(runs[0]),
        "flips": flips(runs[0]),
        "samples": answers_by_prompt(runs),
        "plotly": charting_library(),
    }


def charting_library() -> str:
    return (resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")


def _has_overlay(runs: Sequence[Run], plot: Forest) -> bool:
    # A run may have many metrics, and one that only one task has is drawn well enough under Sets.
    if plot.measure != LOSS and len(plot.sets) < 2:
        return False
    return any(len(run.series.get(series, ())) > 1 for run in runs for series in plot.sets)
