"""A group's aggregate metrics: means over its tasks, weighted by their sizes or evenly."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from lm_eval.api.metrics import (
    aggregate_subtask_metrics,
    pooled_sample_stderr,
    unweighted_mean_stderr,
)

from ...data.errors import DataError
from .definitions import GroupDefinition, tasks_in
from .fingerprints import digest
from .grading import MetricKey
from .task import Grade, Metric


@dataclass(frozen=True)
class Aggregate:
    """One metric of a group: the mean of that metric over the group's tasks."""

    key: MetricKey
    parts: list[tuple[str, Metric]]  # each task that has the metric, by name
    weight_by_size: bool

    def metric(self, name: str) -> Metric:
        metrics = [metric for _, metric in self.parts]
        return Metric(
            name,
            higher_is_better=metrics[0].higher_is_better,
            is_mean=all(metric.is_mean for metric in metrics),
            questions=[question for metric in metrics for question in metric.questions],
            fingerprint=digest([metric.fingerprint for metric in metrics], self.weight_by_size),
        )

    def grade(self, by_task: Mapping[str, Mapping[MetricKey, Grade]]) -> Grade:
        grades = [by_task[name][self.key] for name, _ in self.parts]
        sizes = [len(metric.questions) for _, metric in self.parts]
        value = aggregate_subtask_metrics([g.value for g in grades], sizes, self.weight_by_size)
        stderr, errors = None, [grade.stderr for grade in grades]
        if None not in errors:
            stderr = float(
                pooled_sample_stderr(errors, sizes)
                if self.weight_by_size
                else unweighted_mean_stderr(errors)
            )
        per_question = None
        scores = [grade.per_question for grade in grades if grade.per_question is not None]
        if len(scores) == len(grades):
            if not self.weight_by_size:  # A question of a small task then counts for more.
                scores = [each * sum(sizes) / (len(sizes) * len(each)) for each in scores]
            per_question = np.concatenate(scores)
        answers = [answer for grade in grades for answer in grade.answers]
        written = [text for grade in grades for text in grade.written]
        return Grade(float(value), stderr, per_question, answers, written)


def aggregates_of(
    group: GroupDefinition, by_task: Mapping[str, Mapping[MetricKey, Metric]]
) -> list[Aggregate]:
    names = [task.name for task in tasks_in(group)]
    keys = dict.fromkeys(key for name in names for key in by_task[name])
    aggregates = []
    for config in group.aggregates:
        found = [key for key in keys if key.metric == config.metric]
        found = [key for key in found if not config.filter_list or key.filter in config.filter_list]
        if not found and not group.is_of_harness:
            raise DataError(
                f'none of the tasks of "{group.name}" has the metric {config.metric} as its '
                f"aggregate_metric_list asks; they have {', '.join(map(str, keys))}"
            )
        for key in found:
            parts = [(name, by_task[name][key]) for name in names if key in by_task[name]]
            aggregates.append(Aggregate(key, parts, bool(config.weight_by_size)))
    return aggregates
