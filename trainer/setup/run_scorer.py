"""Scores a run's kept weights on the sets that they lack, and stores the results in the run."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...checkpointing.checkpoint import Checkpoint, open_checkpoint
from ...checkpointing.errors import CheckpointError
from ..devices import release_memory
from ..errors import listed
from ..state import TrainState
from ..tracking.lineage import Origin
from ..tracking.record import Record
from ..validation.backlog import in_chunks
from ..validation.evaluator import FixedSet, Score
from .baseline import WeightsGone
from .job import Job, UserParts
from .origin_scorer import OriginScorer
from .score_book import Due, ScoreBook
from .session import Session
from .weight_scorer import WeightScorer

log = logging.getLogger(__name__)


@dataclass
class RunScorer:
    """Does the scoring that a `ScoreBook` plans, one checkpoint after another.

    Every rank must call each method. Only rank 0 reads and writes `book`.
    """

    job: Job
    user: UserParts
    session: Session
    book: ScoreBook
    interrupted: Callable[[], bool]
    on_records: Callable[[Sequence[Record]], None]
    opened: Checkpoint  # the one that was opened last, kept because opening verifies every byte

    def __post_init__(self) -> None:
        self._world = self.session.world
        self._mesh = self.job.mesh(self._world)
        self._scorer: WeightScorer | None = None
        self._unshown: list[Record] = []

    def catch_up(
        self, checkpoints: Mapping[int, Path], finished: bool, release: Callable[..., None]
    ) -> None:
        """Scores `checkpoints`, and passes each step to `release` once it is no longer needed."""
        work, without_baseline = self._world.from_first(
            lambda: self.book.plan(checkpoints, finished)
        )
        release(*(checkpoints.keys() - {due.step for due in work}))
        self._store(self.book.store_groups)
        if without_baseline:
            scores = self._score_origin(self.book.lineage.origin, without_baseline)
            self._world.from_first(lambda: self.book.store_baseline(scores))
        for due in work:
            if self.interrupted():
                break
            if due.path:
                self._score_checkpoint(due, due.path)
            else:
                self._score_step_zero(due)
            release(due.step)
            self._store(self.book.store_groups)
            self._show()
        self._store(self.book.store_missing_changes)
        self._show()

    def _score_step_zero(self, due: Due) -> None:
        scores = self._score_origin(self.book.lineage.step_zero, due.names)
        self._store(lambda: self.book.store("validation", TrainState(), scores, None))

    def _score_origin(self, origin: Origin, names: Sequence[str]) -> dict[str, Score]:
        self._scorer = None  # two models may not fit in memory
        release_memory()
        score = OriginScorer(
            self.job, self.user, self._mesh, self.session.console, self.interrupted
        )
        try:
            return score(origin.also_of(self.book.run_dir), self._sets(names))[1]
        except WeightsGone as error:
            log.warning("%s cannot be scored on the run's first weights: %s", listed(names), error)
            return {}

    def _score_checkpoint(self, due: Due, path: Path) -> None:
        try:
            scorer = self._load(path)
        except CheckpointError as error:
            log.warning("Step %d is not scored: %s", due.step, error)
            return
        for sets in in_chunks(self._sets(due.names), scorer.rows_per_pass):
            self._score(scorer, "validation", sets)
        if due.test and self.job.test_set:
            self._score(scorer, "test", [self.job.test_set])
        self.opened.release()

    def _load(self, path: Path) -> WeightScorer:
        if not (path == self.opened.path and self._world.from_first(self.opened.is_current)):
            self.opened = open_checkpoint(path, self._world.host)
        if self._scorer is None:
            self._scorer = WeightScorer(
                *(self.job, self._mesh, self.session.console, self.job.fixed_sets),
                *(self.opened, self.user),
                interrupted=self.interrupted,
                memory=self.book.folder.path / "memory",
            )
        self._scorer.load(self.opened)
        return self._scorer

    def _score(self, scorer: WeightScorer, kind: str, sets: Sequence[FixedSet]) -> None:
        state = TrainState.from_json(self.opened.state, self.opened.path)
        counters = {s.name: s.schedule.counter_before(state.step, s.size) for s in sets}
        scores = scorer.score(sets, counters)
        self._store(lambda: self.book.store(kind, state, scores, self.opened))

    def _store(self, store: Callable[[], list[Record]]) -> None:
        records = self._world.from_first(store)
        self._unshown += records
        self.on_records(records)

    def _show(self) -> None:
        """Prints one table for each step, since a table's verdicts are corrected together."""
        tables = defaultdict(list)
        for record in self._unshown:
            tables[record["step"], record["kind"] == "test"].append(record)
        for _, records in sorted(tables.items()):
            self.session.console.round(records)
        self._unshown = []

    def _sets(self, names: Sequence[str]) -> list[FixedSet]:
        wanted = set(names)
        return [entry for entry in self.job.sets if entry.name in wanted]
