"""Rank 0's part of `heldout score`: reads what a run lacks, and writes the results into it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from ...checkpointing.checkpoint import Checkpoint
from ..errors import RunError
from ..recipe.recipe import Recipe
from ..state import TrainState
from ..tracking.lineage import Lineage
from ..tracking.record import Record, read_records
from ..tracking.scores import read_scores
from ..validation.backlog import Backlog
from ..validation.documents import RunDocuments, ScoredSet, baseline_kind
from ..validation.evaluator import FixedSet, Score
from ..validation.records import paired_fields
from ..validation.rounds import with_results
from ..validation.score_folder import ScoreFolder
from .baseline import is_whole, matched
from .job import Job
from .origins import lineage_of, scorers_scores, stored_scores

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Due:
    """The work to do on one step's weights."""

    step: int
    path: Path | None  # None for a step 0 that was not kept, and is built again
    names: list[str]
    test: bool = False


def origins_of(lineage: Lineage) -> tuple[str, str]:
    return lineage.step_zero.key, lineage.origin.key


class ScoreBook:
    """Plans the work of `heldout score` from a run's records, and stores its results."""

    def __init__(self, run_dir: Path, job: Job, lineage: Lineage, stored: Recipe) -> None:
        """`stored` is the run's own recipe, without the overrides that the job's has."""
        self.run_dir, self.lineage, self.folder = run_dir, lineage, ScoreFolder(run_dir)
        self._job, self._stored = job, stored
        self._sets: list[FixedSet] = []  # those of the job that fit the run
        self._backlog = Backlog([], [])
        self._groups: dict[str, list[FixedSet]] = {}
        self._baseline: dict[str, ScoredSet] = {}
        # A follower plans again and again, but tries, reads or says each of these only once.
        self._tried_zero: set[str] = set()
        self._tried_origin: set[str] = set()
        self._excerpted: set[str] = set()
        self._warned: set[str] = set()

    def plan(self, checkpoints: Mapping[int, Path], finished: bool) -> tuple[list[Due], list[str]]:
        """Returns the work, oldest step first, and the sets to score on the origin before it."""
        backlog = self._read_backlog()
        if self._backlog.scored() - backlog.scored():  # a restart may have set all the files aside
            self._tried_zero, self._tried_origin, self._excerpted = set(), set(), set()
        self._backlog = backlog
        self._sets = sets = [s for s in self._job.sets if self._fits_the_run(s)]
        test = self._job.test_set
        test = test if test and self._fits_the_run(test) else None
        for name in backlog.replaced(sets):
            self._warn_once(f"{name} has changed, so its new scores replace its earlier ones")
        self._groups = backlog.group_members(
            self._job.recipe.validation, self._stored.validation, sets
        )
        work = []
        for step, path in checkpoints.items():
            is_last = finished and step == max(checkpoints)
            names = [entry.name for entry in backlog.due(sets, step, is_last)]
            lacks_test = is_last and test is not None and backlog.lacks(step, test)
            work.append(Due(step, path, names, lacks_test))
        if self._job.recipe.validation.eval_at_step_zero and 0 not in checkpoints:
            work.insert(0, Due(0, None, self._lacking_step_zero(sets)))
        work = [due for due in work if due.names or due.test]
        return work, self._without_baseline(sets, work)

    def store(
        self, kind: str, state: TrainState, scores: Mapping[str, Score], weights: Checkpoint | None
    ) -> list[Record]:
        """Stores the scores of `weights`. Returns their records."""
        sets = [self._job.test_set] if kind == "test" and self._job.test_set else self._job.sets
        if not (scored := with_results(sets, scores, state.step)):
            return []
        documents = [entry.stored(scores[entry.name]) for entry in scored]
        if kind == "validation" and state.step == 0 and not self.lineage.baseline:
            self._baseline |= {entry.name: entry for entry in documents}
        records = []
        for entry in scored:
            before = entry.schedule.counter_before(state.step, entry.size)
            counter = scores[entry.name].samples + (before if kind == "validation" else 0)
            records.append(entry.record(state, scores[entry.name], self._baseline, counter))
        self._add_excerpts(sets, scores)
        with self.folder.changing():
            if not self._is_same_run() or (weights and not weights.is_current()):
                log.warning("Step %d was undone or removed while it was scored", state.step)
                return []
            self.folder.add_documents(kind, state.step, documents)
            self._append(records)
        return records

    def store_groups(self) -> list[Record]:
        """Stores the averages that the stored records now allow."""
        if not self._groups:
            return []
        groups = self._job.recipe.validation.groups
        with self.folder.changing():
            backlog = self._read_backlog()  # again, as a resume may have dropped some records
            records = [
                record
                for name, members in self._groups.items()
                for record in backlog.group_records(name, members, groups[name].average)
            ]
            self._append(records)
        return records

    def store_missing_changes(self) -> list[Record]:
        """Adds the change to each record that was made before its set had a baseline."""
        sets = [entry for entry in self._sets if entry.name in self._baseline]
        if not self._backlog.unpaired(sets):
            return []
        records, documents_at = [], cache(partial(self.folder.documents.read, "validation"))
        with self.folder.changing():
            for record in self._read_backlog().unpaired(sets) if self._is_same_run() else ():
                if scored := documents_at(record["step"]).get(record["set"]):
                    before = self._baseline[scored.name].scores
                    records.append(record | paired_fields(scored.scores, before))
            records = [record for record in records if record["delta"] is not None]
            self._append(records)
        return records and records + self.store_groups()

    def store_baseline(self, scores: Mapping[str, Score]) -> None:
        scored = with_results(self._job.sets, scores, 0)
        self._keep_baseline([entry.stored(scores[entry.name]) for entry in scored])

    def _keep_baseline(self, found: Sequence[ScoredSet]) -> None:
        self._baseline |= {scored.name: scored for scored in found}
        with self.folder.changing():
            if found and self._is_same_run():
                self.folder.add_documents(baseline_kind(self.lineage.origin), 0, found)

    def _append(self, records: Sequence[Record]) -> None:
        if records:
            self.folder.append(records)
            self._backlog.add(records)

    def _add_excerpts(self, sets: Sequence[FixedSet], scores: Mapping[str, Score]) -> None:
        new = [s for s in sets if s.name in scores and s.fingerprint not in self._excerpted]
        if new:
            self.folder.documents.add_excerpts((s.fingerprint, s.excerpts()) for s in new)
            self._excerpted |= {entry.fingerprint for entry in new}

    def _is_same_run(self) -> bool:
        return origins_of(lineage_of(self.run_dir)) == origins_of(self.lineage)

    def _read_backlog(self) -> Backlog:
        return Backlog(read_records(self.run_dir), read_scores(self.run_dir))

    def _fits_the_run(self, entry: FixedSet) -> bool:
        """Returns False for a set whose scores would join the trainer's curve of other samples."""
        if not self._backlog.clashes(entry):
            return True
        problem = f"the run scored other samples as {entry.name}"
        stored, now = self._stored.validation, self._job.recipe.validation
        if entry.kind == "test" and now.test != stored.test:
            raise RunError(f"validation.test: {problem}; add this one to validation.sets")
        if entry.kind == "sample" and now.samples != stored.samples:
            raise RunError(
                f"validation.samples: {problem}; keep the run's own prompts and options, and list "
                "new prompts after them"
            )
        for name, options in now.declared.items():
            if options is entry.options and options not in stored.declared.values():
                raise RunError(f"{now.key_of(name)}: {problem}; choose another name")
        self._warn_once(f"{entry.name} is left out, as {problem}; add it under another name")
        return False

    def _lacking_step_zero(self, sets: Sequence[FixedSet]) -> list[str]:
        lacking = [s for s in self._backlog.due(sets, 0, False) if s.name not in self._tried_zero]
        self._tried_zero |= {entry.name for entry in lacking}
        if lacking and not self.lineage.baseline:
            # The trainer scores a set that is added on a resume, though it logs no record of that.
            done = RunDocuments(self.run_dir).trained.baseline().values()
            known = {(scored.name, scored.fingerprint) for scored in done}
            lacking = [entry for entry in lacking if (entry.name, entry.fingerprint) not in known]
        return [entry.name for entry in lacking]

    def _without_baseline(self, sets: Sequence[FixedSet], work: Sequence[Due]) -> list[str]:
        """Reads the stored baselines of the sets that need one, and returns those that lack one."""
        names = {name for due in work for name in due.names}
        names |= {record["set"] for record in self._backlog.unpaired(sets)}
        names -= self._tried_origin
        self._tried_origin |= names
        if work and work[0].step == 0 and not self.lineage.baseline:
            names -= set(work[0].names)
        if not (wanted := [entry for entry in sets if entry.name in names]):
            return []
        origin = self.lineage.origin.also_of(self.run_dir)
        found, changed = matched(wanted, scorers_scores(origin)), self._backlog.replaced(wanted)
        for entry in wanted:  # the baseline of a window serves no other window
            is_same_window = entry.schedule.limit and entry.name not in changed
            if not (is_same_window or is_whole(found.get(entry.name), entry)):
                found.pop(entry.name, None)
        found |= matched(wanted, stored_scores(origin))
        self._baseline |= found
        # The report looks for a baseline only in this run's folder, and by the set's name.
        here = RunDocuments(self.run_dir).baseline().values()
        known = {(scored.name, scored.fingerprint) for scored in here}
        self._keep_baseline([s for s in found.values() if (s.name, s.fingerprint) not in known])
        has_origin = self.lineage.baseline or self._job.recipe.validation.eval_at_step_zero
        return [entry.name for entry in wanted if has_origin and entry.name not in found]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)
