"""Finds the steps where a stage or a branch began, which every chart marks with a line."""

from collections.abc import Iterator, Sequence
from typing import Any

from .runs import Run


def marks(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Returns one mark for each such step. Its label names the runs, unless it is true of all."""
    found: dict[int, dict[str, list[str]]] = {}
    for run in runs:
        for step, event in dict.fromkeys(_events(run)):
            found.setdefault(step, {}).setdefault(event, []).append(run.name)

    def label(event: str, names: Sequence[str]) -> str:
        return event if len(names) == len(runs) else f"{event} ({', '.join(names)})"

    return [
        {"step": step, "labels": [label(*entry) for entry in events.items()]}
        for step, events in sorted(found.items())
    ]


def _events(run: Run) -> Iterator[tuple[int, str]]:
    for branch in run.lineage.branches:
        yield branch.step, f"branch from {branch.parent.name}"
    for number, step in enumerate(run.stage_starts, 2):
        yield step, f"stage {number}"
