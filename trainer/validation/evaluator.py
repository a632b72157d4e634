"""The seam between a round and what it scores: a set, its `Score`, and the evaluator between them.

Rounds, baselines, rules and `heldout score` know only these types. A set says what its number is
and how it is logged and stored, and the evaluator of its kind scores it on the current weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..state import TrainState
from ..tracking.measure import LOSS, Measure
from ..tracking.record import Record
from .config import RuleOptions
from .documents import ScoredSet
from .records import header
from .schedule import Schedule
from .statistics import NO_SCORES, DocumentScores, Estimate


@dataclass
class Score:
    """The totals from scoring one set in one round."""

    samples: int
    nats: float = 0.0
    targets: int = 0
    documents: int = 0  # how many had at least one target scored
    whole: DocumentScores = NO_SCORES  # the documents that had all their targets scored
    # For bits per byte: each such document's loss without its closing tokens, and their total size.
    text_nats: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    utf8_bytes: int = 0
    seconds: float = 0.0
    aux: dict[str, float] = field(default_factory=dict)
    metric: Estimate | None = None  # a task's result, as the harness aggregates it
    answers: Sequence[str | None] = ()  # what the model chose or wrote, for each of `whole`
    written: Sequence[str | None] | None = None  # the same, before a filter took a part


class AnySet(ABC):
    """Anything that a round scores, and that has one record, one counter and one baseline."""

    name: str
    kind: str  # of its records, which also chooses its evaluator
    schedule: Schedule
    options: RuleOptions
    fingerprint: str

    @property
    def measure(self) -> Measure | None:
        """What its number is, or None if it has no number for a rule to watch."""
        return LOSS

    @property
    def alias(self) -> str | None:
        """Another name by which a rule may watch it."""
        return None

    @property
    def budget(self) -> float | None:
        return self.options.max_regression

    @property
    def protected_by(self) -> str | None:
        return None if self.budget is None else self.options.protected_by

    @abstractmethod
    def fields(self, score: Score, baseline: ScoredSet | None) -> Record:
        """Returns the results in its record."""

    @abstractmethod
    def stored(self, score: Score) -> ScoredSet:
        """Returns each document's score, as `run_dir/documents/` keeps it."""

    def record(
        self, state: TrainState, score: Score, baselines: Mapping[str, ScoredSet], counter: int
    ) -> Record:
        """`counter` is the set's count of samples, with those of this score."""
        before = baselines.get(self.name)
        same = before if before and before.fingerprint == self.fingerprint else None
        record = header(self.kind, self.name, state.step, state.consumed_train_samples)
        record |= self.fields(score, same) | {"consumed_samples": counter}
        return record if self.budget is None else record | {"max_regression": self.budget}


class FixedSet(AnySet):
    """A set whose content is known in advance, so that it can be scored again on any weights."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The samples in the whole set."""

    @property
    @abstractmethod
    def stored_documents(self) -> int:
        """How many scores are stored when the whole set is scored."""

    @abstractmethod
    def excerpts(self) -> Iterable[str]:
        """Yields the start of each document, for the report."""

    @property
    def family(self) -> Hashable:
        """Neighbouring sets of one family are scored by the same forward passes."""
        return self.name

    @property
    def samples_per_round(self) -> int:
        return self.schedule.samples(self.size)


def aliases_of(sets: Iterable[AnySet]) -> dict[str, str]:
    return {entry.alias: entry.name for entry in sets if entry.alias}


class Evaluator(Protocol):
    def score(
        self, sets: Sequence[Any], counters: Mapping[str, int], done: Collection[str] = ()
    ) -> dict[str, Score]:
        """Scores, in order, the sets that are not in `done`. Every rank must call this.

        If a stop cuts a set short, that set and those after it are left out of the result. Only
        rank 0 gets the results. Other ranks get the sample counts.
        """


@dataclass(frozen=True)
class Evaluators:
    """An evaluator of all kinds of set, which hands each to the evaluator of its kind."""

    by_kind: Mapping[str, Evaluator]

    def score(
        self, sets: Sequence[AnySet], counters: Mapping[str, int], done: Collection[str] = ()
    ) -> dict[str, Score]:
        scores: dict[str, Score] = {}
        for kind, members in groupby(sets, lambda entry: entry.kind):
            scores |= self.by_kind[kind].score(list(members), counters, done)
        return scores
