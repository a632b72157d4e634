"""Runs a validation round: scores the due sets, advances their counters and builds their records.

A signal or a time limit can cut a round short. `TrainState` remembers which sets were finished, so
a resumed run scores only the others. Groups and decisions wait until the round is complete.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..parallel.world import World
from ..state import TrainState
from ..tracking.record import SET_KINDS, Record
from ..tracking.tail import records_at
from .config import ValidationConfig
from .decisions import Decisions
from .documents import DocumentStore, ScoredSet
from .evaluator import AnySet, Evaluator, Score
from .records import group_fields, header
from .steering import Steering

S = TypeVar("S", bound=AnySet)

log = logging.getLogger(__name__)


@dataclass
class Validator:
    """Says which sets are due at a step, scores them, and acts on the results."""

    config: ValidationConfig
    sets: Sequence[AnySet]
    test_set: AnySet | None
    evaluator: Evaluator
    decisions: Decisions
    steering: Steering
    world: World
    run_dir: Path | None  # where each document's score is stored; None stores nothing
    baseline: dict[str, ScoredSet]  # the scores that changes are from; only rank 0 has them
    step_zero_is_baseline: bool
    _for_steering_only: set[str] = field(default_factory=set, init=False)  # in the due round

    def due(self, state: TrainState, last_step: bool) -> list[AnySet]:
        # A finished round is reopened in two cases: a resume at step 0 may have added a set, or the
        # step turns out to be the last, because the data ended or train_iters was lowered.
        if state.round_finished and state.step and not last_step:
            return []
        scheduled = {s.name for s in self.sets if s.schedule.due(state.step, last_step)}
        early = {s.name for s in self.sets if self.steering.looks_early(s.name, state)}
        self._for_steering_only = early - scheduled
        return [entry for entry in self.sets if entry.name in scheduled or entry.name in early]

    def round(self, state: TrainState, sets: Sequence[AnySet]) -> list[Record]:
        """Scores those of `sets` that this step has not scored yet. Every rank must call this.

        Returns a record for each set that was finished. Once all of `sets` are finished, it also
        returns the groups' and the steering's records, and passes the results to `Decisions`.
        """
        counters = state.consumed_valid_samples_per_set
        scores = self.evaluator.score(sets, counters, state.evaluated)
        for name, score in scores.items():
            counters[name] += score.samples
            state.evaluated.append(name)
        records = self._records("validation", state, sets, scores, counters)
        results = state.unfinished_round | {record["set"]: record for record in records}
        if not {entry.name for entry in sets} <= set(state.evaluated):
            state.unfinished_round = results
        elif results or not state.round_finished:
            earlier = self._earlier_records(state) if state.round_finished else {}
            steered = self.steering.observe(state, results)
            unseen = {
                name: results.pop(name) for name in self._for_steering_only if name in results
            }
            groups = self._groups(state, earlier | results)
            results |= {record["set"]: record for record in groups}
            self.decisions.observe(state, results, earlier)
            state.unfinished_round, state.round_finished = unseen, True
            records += groups + steered
        return records

    def test(self, state: TrainState) -> list[Record]:
        if self.test_set is None or state.tested:
            return []
        scores = self.evaluator.score([self.test_set], {})
        state.tested = bool(scores)
        counters = {name: score.samples for name, score in scores.items()}
        return self._records("test", state, [self.test_set], scores, counters)

    def _records(
        self,
        kind: str,
        state: TrainState,
        sets: Sequence[AnySet],
        scores: Mapping[str, Score],
        counters: Mapping[str, int],
    ) -> list[Record]:
        def on_first_rank() -> list[Record]:
            scored = with_results(sets, scores, state.step)
            if self.run_dir and scored:
                stored = [entry.stored(scores[entry.name]) for entry in scored]
                DocumentStore(self.run_dir).add(kind, state.step, stored)
                if kind == "validation" and state.step == 0 and self.step_zero_is_baseline:
                    self.baseline |= {entry.name: entry for entry in stored}
            return [
                s.record(state, scores[s.name], self.baseline, counters[s.name]) for s in scored
            ]

        return self.world.from_first(on_first_rank)

    def _earlier_records(self, state: TrainState) -> dict[str, Record]:
        """Returns the records that this step's round produced before it was reopened.

        They are read from the log, because the run may have been resumed since then.
        """
        run_dir, fingerprints = self.run_dir, state.set_fingerprints
        assert run_dir is not None
        logged = self.world.from_first(lambda: records_at(run_dir, state.step))
        return {
            record["set"]: record
            for record in logged
            if record["kind"] == "group"
            or (
                record["kind"] in SET_KINDS
                and record.get("fingerprint") == fingerprints.get(record["set"])
                and record["set"] not in state.unfinished_round
            )
        }

    def _groups(self, state: TrainState, results: Mapping[str, Record]) -> list[Record]:
        return [
            header("group", name, state.step, state.consumed_train_samples)
            | group_fields([results[m] for m in members], self.config.groups[name].average)
            for name, members in self.decisions.members.items()
            if name not in results and all(member in results for member in members)
        ]


def with_results(sets: Sequence[S], scores: Mapping[str, Score], step: int) -> list[S]:
    """Returns the sets that have a result, and warns of those that were scored but have none."""
    for name in (name for name, score in scores.items() if not score.targets):
        log.warning("%s has no result at step %d: all its targets were masked", name, step)
    return [entry for entry in sets if entry.name in scores and scores[entry.name].targets]
