"""Benchmarks as sets: each metric of a task is a set, whose documents are the task's questions."""

import logging
import math
import time
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

from ..inference.inference import Inference
from ..parallel.world import World
from ..tasks.task import Grade, Metric, Prompting, Task
from ..tracking.console import Console
from ..tracking.measure import Measure
from ..tracking.record import Record
from .config import RuleOptions
from .documents import ScoredSet
from .evaluator import FixedSet, Score
from .records import level_fields, paired_fields
from .schedule import Schedule
from .statistics import DocumentScores, Estimate

NO_MEAN = "this metric is no mean over questions, so its change has no paired interval"
# Some answers of any model run on. More than this share suggests that the limit decides the score.
_MOST_UNFINISHED = 0.1

log = logging.getLogger(__name__)


@dataclass(eq=False)
class TaskSet(FixedSet):
    task_name: str  # in the recipe
    schedule: Schedule
    options: RuleOptions
    task: Task
    metric: Metric
    prompting: Prompting
    kind = "task"

    def __post_init__(self) -> None:
        self.name = f"{self.task_name}/{self.metric.name}"
        self.fingerprint = self.metric.fingerprint[:16]

    @property
    def alias(self) -> str | None:
        """The task's name, if a rule on the task as a whole watches this metric."""
        return self.task_name if self.metric.name == self.task.watched else None

    @property
    def measure(self) -> Measure:
        return Measure.of_metric(self.metric.name.rpartition("/")[2], self.metric.higher_is_better)

    @property
    def budget(self) -> float | None:
        return self.options.max_regression if self.alias else None

    @property
    def size(self) -> int:
        return len(self.metric.questions)

    @property
    def stored_documents(self) -> int:
        return self.size if self.metric.is_mean else 1

    @property
    def family(self) -> Hashable:
        return self.task

    @property
    def cut_questions(self) -> int:
        return sum(question.was_cut for question in self.metric.questions)

    def excerpts(self) -> Iterable[str]:
        return (question.excerpt for question in self.metric.questions)

    def score_of(self, grade: Grade) -> Score:
        metric = Estimate(grade.value, grade.stderr, self.size - 1)
        score = partial(Score, self.size, targets=self.stored_documents, metric=metric)
        if grade.per_question is None:
            return score(whole=DocumentScores.of_whole_set(grade.value))
        whole = DocumentScores.of_values(grade.per_question)
        return score(whole=whole, answers=grade.answers, written=grade.written)

    def fields(self, score: Score, baseline: ScoredSet | None) -> Record:
        assert score.metric is not None
        return {
            **level_fields(self.measure, score.metric),
            **paired_fields(score.whole, baseline.scores if baseline else None),
            "documents": self.size,
            "cut_documents": self.cut_questions,
            "samples": score.samples,
            "seconds": score.seconds,
            "fingerprint": self.fingerprint,
            "tokenizer": self.prompting.tokenizer.fingerprint[:16],
            **({} if self.metric.is_mean else {"note": NO_MEAN}),
        }

    def stored(self, score: Score) -> ScoredSet:
        identity = self.name, self.fingerprint, score.whole
        if not self.metric.is_mean:
            return ScoredSet(*identity, [None], [None], [None], [None])
        questions = self.metric.questions
        places = [q.file for q in questions], [q.line for q in questions]
        expected = [question.expected for question in questions]
        return ScoredSet(*identity, *places, score.answers, expected, score.written)


@dataclass(frozen=True)
class TaskEvaluator:
    """Answers each task's requests once, and grades the answers by all of its metrics."""

    inference: Inference
    world: World
    console: Console
    _warned: set[str] = field(default_factory=set, init=False)

    def score(
        self, sets: Sequence[TaskSet], counters: Mapping[str, int], done: Collection[str] = ()
    ) -> dict[str, Score]:
        scores: dict[str, Score] = {}
        for _, members in groupby((s for s in sets if s.name not in done), lambda s: s.task):
            started = time.perf_counter()
            if not (found := self._score_task(list(members))):
                break
            for score in found.values():
                score.seconds = (time.perf_counter() - started) / len(found)
            scores |= found
        return scores

    def _score_task(self, sets: Sequence[TaskSet]) -> dict[str, Score]:
        """Returns nothing if a stop cuts the task short."""
        task, name = sets[0].task, sets[0].task_name
        progress = partial(self.console.scoring, name, unit="requests")
        if (likelihoods := self.inference.likelihoods(task.continuations, progress)) is None:
            return {}
        decode = sets[0].prompting.decode
        if (generated := self.inference.generate(task.prompts, decode, progress)) is None:
            return {}
        self._warn_of_unfinished(sets[0], generated)
        scores = {entry.name: Score(entry.size) for entry in sets}
        with self.world.together(f"grading {name}"):
            if self.world.rank == 0:
                grades = task.grade(likelihoods, generated)
                if any(math.isnan(each.log_probability) for each in likelihoods):
                    grades = {metric: _not_a_number(grade) for metric, grade in grades.items()}
                scores = {entry.name: entry.score_of(grades[entry.metric.name]) for entry in sets}
        return scores

    def _warn_of_unfinished(self, entry: TaskSet, generated: Sequence[Sequence[int]]) -> None:
        unfinished = sum(
            not prompt.has_stopped(tokens, entry.prompting.decode)
            for prompt, tokens in zip(entry.task.prompts, generated, strict=True)
        )
        if unfinished > _MOST_UNFINISHED * len(generated) and entry.task_name not in self._warned:
            self._warned.add(entry.task_name)
            log.warning(
                "%s: %d of %d answers were still going at max_gen_toks, and are graded as they "
                "stand; raise it in generation_kwargs, or end them with until",
                *(entry.task_name, unfinished, len(generated)),
            )


def _not_a_number(grade: Grade) -> Grade:
    """The harness takes NaN for the first choice, which would give a broken model an accuracy."""
    each = None if grade.per_question is None else grade.per_question * math.nan
    return replace(grade, value=math.nan, stderr=None, per_question=each)
