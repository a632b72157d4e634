"""Grades one task's answers with the harness's filters, metrics and aggregations."""

import math
from collections.abc import Sequence
from copy import deepcopy
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from lm_eval.api.metrics import mean, mean_stderr

from ...data.errors import DataError
from ..inference.requests import Likelihood
from .asking import AskedQuestion, located
from .fingerprints import digest, digest_requests
from .harness_task import HarnessTask
from .isolation import replaced
from .task import Grade, Metric

_NO_FILTER = "none"
_FILTERS_THAT_READ_DOCS = ("custom", "multi_choice_regex")


class MetricKey(NamedTuple):
    metric: str
    filter: str

    def __str__(self) -> str:
        return self.metric if self.filter == _NO_FILTER else f"{self.metric},{self.filter}"


Scores = dict[MetricKey, dict[int, Any]]  # what each question, by its index, gives to each metric


class TaskGrader:
    """Turns a model's answers to one of the harness's tasks into a `Grade` for each metric."""

    def __init__(self, task: Any, asked: list[AskedQuestion], think_end: str | None) -> None:
        self._task, self._asked, self._think_end = task, asked, think_end
        self._instances = [instance for each in asked for instance in each.instances]
        # What grades in place of the harness's usual code: a function, or a class of the task's.
        self._own_code = (
            task.config.process_results if isinstance(task, HarnessTask) else type(task)
        )
        self.metrics: dict[MetricKey, Metric] = {}

    def find_metrics(
        self, likelihoods: Sequence[Likelihood], answers: Sequence[Sequence[int]]
    ) -> None:
        """Grades made-up answers, since a task's code may name its metrics only as it returns them.

        This also brings out a mistake in the grading now, and not at the first round.
        """
        scores = self._scores(likelihoods, answers)
        declared, filters = list(self._task.aggregation()), list(self._instances[0].filtered_resps)

        def place(key: MetricKey) -> tuple[int, int]:
            return filters.index(key.filter), [*declared, key.metric].index(key.metric)

        questions = [each.question for each in self._asked]
        asked = digest_requests(request for each in self._asked for request in each.requests)
        shared = digest(asked, self._right_answers(), self._task.config.repeats, self._think_end)
        for key in sorted(scores, key=place):
            values = list(scores[key].values())
            if key.metric == "bypass" or not isinstance(self._aggregate(key, values), Real):
                continue
            self.metrics[key] = Metric(
                str(key),
                higher_is_better=self._task.higher_is_better().get(key.metric) is not False,
                is_mean=self._aggregation(key) in (mean, np.mean) and len(values) == len(questions),
                questions=questions,
                fingerprint=digest(shared, self._rules(key)),
            )
        if not self.metrics:
            raise DataError(
                f"none of its metrics gives a number for {self._task.OUTPUT_TYPE}; set metric_list"
            )

    def grade(
        self, likelihoods: Sequence[Likelihood], answers: Sequence[Sequence[int]]
    ) -> dict[MetricKey, Grade]:
        scores, grades = self._scores(likelihoods, answers), {}
        for key, metric in self.metrics.items():
            by_question = scores.get(key, {})
            values = list(by_question.values())
            value = float(self._aggregate(key, values)) if values else math.nan
            has_stderr = self._aggregation(key) is mean and len(values) > 1
            per_question = None
            # A question that a task's code passed over leaves the mean as it is.
            if metric.is_mean:
                per_question = np.full(len(self._asked), value)
                per_question[list(by_question)] = values
            grades[key] = Grade(
                value,
                float(mean_stderr(values)) if has_stderr else None,
                per_question,
                [_answer(each, key) for each in self._asked],
                [_before_the_filter(each, key) for each in self._asked],
            )
        return grades

    def _scores(
        self, likelihoods: Sequence[Likelihood], answers: Sequence[Sequence[int]]
    ) -> Scores:
        for each in self._asked:
            for instance, respond in zip(each.instances, each.responders, strict=True):
                instance.resps = respond(likelihoods, answers)
        try:
            with replaced(self._task, "_instances", self._instances):
                self._task.apply_filters()
        except Exception as error:  # A filter's options are not checked until it runs.
            raise DataError(f"filter_list fails ({located(error)}); correct it") from None
        scores: Scores = {}
        for name in self._instances[0].filtered_resps:
            for index, each in enumerate(self._asked):
                # A task's own code may change the document, which the next round needs again.
                doc = deepcopy(each.doc) if self._own_code else each.doc
                responses = [instance.filtered_resps[name] for instance in each.instances]
                try:
                    results = self._task.process_results(doc, responses).items()
                except Exception as error:
                    raise DataError(
                        f"cannot grade {located(error, each.doc, index)}; check that metric_list "
                        f"and filter_list suit {self._task.OUTPUT_TYPE}"
                    ) from None
                for metric, score in results:
                    scores.setdefault(MetricKey(metric, name), {})[index] = score
        return scores

    def _aggregation(self, key: MetricKey) -> Any:
        return self._task.aggregation().get(key.metric, mean)

    def _aggregate(self, key: MetricKey, values: list[Any]) -> Any:
        try:
            return self._aggregation(key)(values)
        except OverflowError:  # the perplexity of a model that has learnt nothing
            return math.inf
        except Exception as error:
            raise DataError(
                f"the metric {key} cannot be computed ({located(error)}); check that it and its "
                f"aggregation suit {self._task.OUTPUT_TYPE}, and any filter ends with take_first"
            ) from None

    def _right_answers(self) -> list[Any]:
        """Returns all that grading reads from the documents, which is not their other fields."""
        functions = [
            step["function"]
            for entry in self._task.config.filter_list or ()
            for step in entry["filter"]
        ]
        reads_docs = any(callable(f) or f in _FILTERS_THAT_READ_DOCS for f in functions)
        if self._own_code or reads_docs:
            return [(each.target, each.choices, each.doc) for each in self._asked]
        return [(each.target, each.choices, len(each.requests)) for each in self._asked]

    def _rules(self, key: MetricKey) -> list[Any]:
        """Returns how one metric is graded, so that adding another leaves its fingerprint alone."""
        config = self._task.config
        # A function may return several metrics, under names that metric_list does not have.
        entries = config.metric_list or ()
        own = [entry for entry in entries if entry["metric"] == key.metric]
        options = [
            {name: entry[name] for name in entry.keys() - {"aggregation", "higher_is_better"}}
            for entry in own or [entry for entry in entries if callable(entry["metric"])]
        ]
        return [
            key.metric,
            self._task.OUTPUT_TYPE,
            [each for each in options if each != {"metric": key.metric}],
            self._aggregation(key),
            [entry["filter"] for entry in config.filter_list or () if entry["name"] == key.filter],
            [self._own_code, self._task.VERSION] if self._own_code else None,
        ]


def _before_the_filter(asked: AskedQuestion, key: MetricKey) -> str | None:
    first = asked.instances[0]
    if first.request_type != "generate_until" or first.resps[0] == _answer(asked, key):
        return None
    return str(first.resps[0])


def _answer(asked: AskedQuestion, key: MetricKey) -> str | None:
    """Returns what the model wrote, or the choice that this metric takes it to have made."""
    first = asked.instances[0]
    if first.request_type == "generate_until":
        response = first.filtered_resps[key.filter]
        return " / ".join(map(str, response)) if isinstance(response, list) else str(response)
    choices = asked.choices
    if first.request_type != "loglikelihood" or not choices or len(asked.instances) < len(choices):
        return None
    scores = np.array([instance.resps[0][0] for instance in asked.instances])
    scores, unconditional = scores[: len(choices)], scores[len(choices) :]
    if key.metric == "acc_norm":
        scores = scores / [len(choice) for choice in choices]
    elif key.metric == "acc_bytes":
        scores = scores / [len(choice.encode()) for choice in choices]
    elif key.metric == "acc_mutual_info" and len(unconditional) == len(scores):
        scores = scores - unconditional
    return str(choices[int(scores.argmax())])
