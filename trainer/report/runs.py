"""Loads a run for the report: its records, grouped by set, and its per-document scores."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..tracking.record import Record, read_records, require_metrics
from ..validation.documents import DocumentStore, ScoredSet

# (kind, name). The name alone is ambiguous: a set may be called "test", or share a group's name.
Series = tuple[str, str]


class Run:
    def __init__(self, run_dir: Path, name: str) -> None:
        require_metrics(run_dir)
        self.name = name
        self.documents = DocumentStore(run_dir)
        self.train: list[Record] = []
        self.series: dict[Series, list[Record]] = {}
        self._rounds: dict[tuple[str, int], dict[str, ScoredSet]] = {}
        for record in read_records(run_dir):
            if record["kind"] == "train":
                self.train.append(record)
            elif record.get("loss") is not None:
                self.series.setdefault((record["kind"], record["set"]), []).append(record)

    def latest(self, series: Series) -> Record | None:
        return self.series[series][-1] if series in self.series else None

    def baseline(self, series: Series) -> Record | None:
        """Returns the series' step-0 record, or None if its latest record has no change from it."""
        first, last = self.series[series][0], self.series[series][-1]
        return first if first["step"] == 0 and change(last) is not None else None

    def scores(self, record: Record) -> ScoredSet | None:
        at = record["kind"], record["step"]
        if at not in self._rounds:
            self._rounds[at] = self.documents.read(*at)
        return self._rounds[at].get(record["set"])


def change(record: Record) -> float | None:
    return record.get("delta") if record["step"] > 0 else None


def load_runs(run_dirs: Sequence[Path]) -> list[Run]:
    """Loads the runs, naming each by its path from the deepest folder that holds them all."""
    paths = list(dict.fromkeys(run_dir.resolve() for run_dir in run_dirs))
    shared = os.path.commonpath([path.parent for path in paths])
    return [Run(path, str(path.relative_to(shared))) for path in paths]


def all_series(runs: Sequence[Run]) -> list[Series]:
    return list(dict.fromkeys(series for run in runs for series in run.series))
