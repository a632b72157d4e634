"""Loads a run for the report: its records, grouped by set, and its per-document scores."""

import math
import os
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

from ..tracking.lineage import Lineage
from ..tracking.measure import LOSS, Measure, value_of
from ..tracking.record import (
    LONG_LOG,
    ROUND_KINDS,
    SET_KINDS,
    Record,
    metrics_path,
    require_metrics,
)
from ..tracking.scores import read_history
from ..tracking.status_file import RunStatus
from ..validation.documents import RunDocuments, ScoredSet, StoredScores
from .shares import ShareHistory

# (kind, name). The name alone is ambiguous: a set may be called "test", or share a group's name.
Series = tuple[str, str]


def series_of(record: Record) -> Series:
    is_of_tasks = record["kind"] == "group" and Measure.of(record) != LOSS
    return "task_group" if is_of_tasks else record["kind"], record["set"]


class Run:
    """One run's records and per-document scores, arranged for the report's sections."""

    def __init__(self, run_dir: Path, name: str, *, whole: bool = False) -> None:
        """Unless `whole`, a long log's curves are drawn from a selection of its records."""
        require_metrics(run_dir)
        self.thinned = not whole and metrics_path(run_dir).stat().st_size > LONG_LOG
        self.name = name
        self.documents = RunDocuments(run_dir)
        self.lineage = Lineage.read(run_dir)
        self.train: list[Record] = []
        self.samples: list[Record] = []
        self.series: dict[Series, list[Record]] = {}
        self._rounds: dict[tuple[str, int], dict[str, ScoredSet]] = {}
        decisions: list[Record] = []
        for record in read_history(run_dir, thinned=self.thinned):
            if record["kind"] == "train":
                self.train.append(record)
            elif record["kind"] in ("blend", "steering"):
                decisions.append(record)
            elif record["kind"] == "sample":
                self.samples.append(record)
            elif value_of(record) is not None:
                self.series.setdefault(series_of(record), []).append(record)
        rounds = (records[-1] for (kind, _), records in self.series.items() if kind != "test")
        self.last_round = max((record["step"] for record in rounds), default=0)
        self.shares = ShareHistory(self.train, decisions)
        self.steering = [record for record in decisions if record["kind"] == "steering"]
        self.steered = {(kind, record["set"]) for record in self.steering for kind in SET_KINDS}
        self.stage_starts = sorted({r["step"] for r in decisions if r["kind"] == "blend"} - {0})
        deferred = status.deferred if (status := RunStatus.read(run_dir)) else []
        scored = [f"{name}/" for kind, name in self.series if kind in SET_KINDS]
        # A set with `split_by` is scored as NAME/VALUE.
        self.awaited = [d for d in deferred if not any(s.startswith(f"{d}/") for s in scored)]

    def latest(self, series: Series) -> Record | None:
        return self.series[series][-1] if series in self.series else None

    def baseline_value(self, series: Series, record: Record) -> float | None:
        """Returns the score that the change in `record` is measured from, if it has a change."""
        if record.get("delta") is None:
            return None
        first, field = self.series[series][0], Measure.of(record).field
        own = first["step"] == 0 and not first.get("delta") and not self.lineage.baseline_from
        if own and _contents(first) == _contents(record):
            return float(first[field])
        # The baseline has no record in this run. A non-finite round borrows it from another round.
        for other in chain([record], reversed(self.series[series])):
            if other.get("delta") is not None and _contents(other) == _contents(record):
                value: float = other[field] - other["delta"]
                if math.isfinite(value):
                    return value
        return None

    def baseline_scores(self, scored: ScoredSet) -> ScoredSet | None:
        """Returns the baseline's scores of the same documents, even if the set was renamed."""
        return self._baseline.find(scored.name, scored.fingerprint)

    @cached_property
    def _baseline(self) -> StoredScores:
        return StoredScores(self.documents.baseline().values())

    def scores(self, record: Record) -> ScoredSet | None:
        at = "validation" if record["kind"] in ROUND_KINDS else record["kind"], record["step"]
        if at not in self._rounds:
            self._rounds[at] = self.documents.read(*at)
        return self._rounds[at].get(record["set"])


def _contents(record: Record) -> object:
    # A group has no fingerprint, but its count of tokens or questions changes when its members do.
    return record.get("fingerprint") or record.get("tokens") or record.get("documents")


def load_runs(run_dirs: Sequence[Path], *, whole: bool = False) -> list[Run]:
    """Loads the runs, naming each by its path from the deepest folder that holds them all."""
    paths = list(dict.fromkeys(run_dir.resolve() for run_dir in run_dirs))
    shared = os.path.commonpath([path.parent for path in paths])
    return [Run(path, str(path.relative_to(shared)), whole=whole) for path in paths]


def all_series(runs: Sequence[Run]) -> list[Series]:
    return list(dict.fromkeys(series for run in runs for series in run.series))


def measure_of(runs: Sequence[Run], series: Series) -> Measure:
    return next(Measure.of(run.series[series][-1]) for run in runs if series in run.series)
