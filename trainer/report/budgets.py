"""Gathers the report's Budgets section: each budgeted set's change, and the shares that held it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..tracking.record import Record
from . import curves
from .forest import Forests
from .runs import Run, Series


@dataclass(frozen=True)
class BudgetSection:
    changes: dict[Series, list[curves.Curve]]
    steered_sources: list[str]
    shares: list[curves.Curve]  # of the steered sources, or of every source if none was steered
    out_of_reach: list[tuple[Run, list[Record]]]  # each set's rounds that were, in each run


def budget_section(runs: Sequence[Run], overview: Forests) -> BudgetSection | None:
    # A run with no budget is drawn too: it shows what the budget prevented.
    changes = {
        series: curves.run_curves(runs, series, "delta") + lines
        for series in overview.rows
        if (lines := curves.budget_lines(runs, series, "delta"))
    }
    steered = list(dict.fromkeys(record["source"] for run in runs for record in run.steering))
    if not changes and not steered:
        return None
    unreachable: dict[tuple[Run, str], list[Record]] = {}
    for run in runs:
        for record in run.steering:
            if record["out_of_reach"]:
                unreachable.setdefault((run, record["set"]), []).append(record)
    return BudgetSection(
        changes,
        steered,
        curves.share_curves(runs, steered),
        [(run, records) for (run, _), records in unreachable.items()],
    )
