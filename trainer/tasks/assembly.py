"""The steps from an entry of the recipe to a `Task`: configs, datasets, requests, then metrics."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ...data.errors import DataError
from ...data.reading.revisions import Revisions
from ..errors import RunError, did_you_mean, listed
from ..inference.requests import Likelihood
from .asking import Asker, located
from .checked_task import CheckedTask
from .config import Options, TaskSource
from .definitions import Definition, TaskDefinition, find_definition, tasks_in, walk
from .grading import MetricKey, TaskGrader
from .groups import Aggregate, aggregates_of
from .harness_task import (
    HarnessTask,
    build_task,
    check_examples,
    offline_if_unreachable,
    shows_own_answer,
)
from .isolation import isolated, own_generators_rewound
from .own_files import QuestionRecords, read_questions, with_questions
from .settings import check_keys_are_used, task_config
from .task import Grade, Metric, Prompting, Task
from .trust import refuse_code_in_config

logger = logging.getLogger(__name__)


def assemble(
    source: TaskSource, prompting: Prompting, label: str, is_trusted: bool, revisions: Revisions
) -> Task:
    with _blamed_on(label), isolated():
        asker = Asker(source, prompting)
        root: Definition = TaskDefinition("questions", {})
        if name := source.definition():
            root = find_definition(name, is_trusted=is_trusted)
        definitions = _by_name(root)
    labels = {
        name: label if each is root else f"{label}: {name}" for name, each in definitions.items()
    }
    configs = {}
    for name, definition in definitions.items():
        with _blamed_on(labels[name]):
            configs[name] = task_config(definition, source, labels[name])
            if not is_trusted:
                refuse_code_in_config(configs[name])
    with _blamed_on(label):
        check_keys_are_used(source, list(configs.values()))
        records = None
        if files := source.files():
            if not isinstance(root, TaskDefinition):
                raise DataError(
                    f'path can replace the data of one task, but "{root.name}" is a group'
                )
            records = read_questions(revisions.source(files), configs[root.name], label)

    tasks, graders = {}, {}
    with (
        isolated(),
        own_generators_rewound(configs.values()),
        offline_if_unreachable(() if files else configs.values()),
    ):
        # All are loaded before any is asked, as in the harness, for those that draw at random.
        for name, config in configs.items():
            with _blamed_on(labels[name]):
                tasks[name] = _load(config, records, _is_users(definitions[name], source))
        for name, task in tasks.items():
            with _blamed_on(labels[name]):
                graders[name] = TaskGrader(task, asker.ask_all(task), source.think_end_token)
        made_up = _made_up_answers(asker, prompting)
        for name, grader in graders.items():
            with _blamed_on(labels[name]):
                grader.find_metrics(*made_up)
                _check_all_are_graded(tasks[name], grader)
    _warn(asker, tasks, label, labels)

    with _blamed_on(label):
        grading = _Grading(root, graders, labels)
    watched = _watched(source.metric, [metric.name for metric in grading.metrics], label)
    return Task(asker.continuations, asker.prompts, grading.metrics, watched, grading.grade)


class _Grading:
    """Names and grades the metrics of a task, or of a group, its subgroups and its tasks."""

    def __init__(
        self, root: Definition, graders: Mapping[str, TaskGrader], labels: Mapping[str, str]
    ) -> None:
        self._graders, self._labels = graders, labels
        self._sources: dict[str, Aggregate | tuple[str, MetricKey]] = {}
        by_task = {name: grader.metrics for name, grader in graders.items()}
        metrics: dict[str, Metric] = {}
        for node in walk(root):
            prefix = "" if node is root else f"{node.name}/"
            if isinstance(node, TaskDefinition):
                for key, metric in by_task[node.name].items():
                    name = f"{prefix}{key}"
                    metrics[name], self._sources[name] = (
                        replace(metric, name=name),
                        (node.name, key),
                    )
            else:
                for aggregate in aggregates_of(node, by_task):
                    name = f"{prefix}{aggregate.key}"
                    metrics[name], self._sources[name] = aggregate.metric(name), aggregate
        self.metrics = list(metrics.values())

    def grade(
        self, likelihoods: Sequence[Likelihood], answers: Sequence[Sequence[int]]
    ) -> dict[str, Grade]:
        by_task = {}
        with isolated():
            for name, grader in self._graders.items():
                with _blamed_on(self._labels[name]):
                    by_task[name] = grader.grade(likelihoods, answers)
        return {
            name: each.grade(by_task) if isinstance(each, Aggregate) else by_task[each[0]][each[1]]
            for name, each in self._sources.items()
        }


@contextmanager
def _blamed_on(label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The harness checks little, so a mistake can raise anything.
        raise RunError(f"{label}: {located(error)}") from error


def _by_name(root: Definition) -> dict[str, TaskDefinition]:
    found: dict[str, TaskDefinition] = {}
    for task in tasks_in(root):
        if found.setdefault(task.name, task) != task:
            raise DataError(
                f'the group has "{task.name}" twice, with other keys; make each an entry of its own'
            )
    return found


def _is_users(definition: TaskDefinition, source: TaskSource) -> bool:
    """Whether the user supplied the questions or the way that they are read."""
    keys = (source.doc_to_text, source.doc_to_choice, source.doc_to_target, source.dataset_path)
    return not definition.is_of_harness or bool(source.files()) or any(k is not None for k in keys)


def _load(config: Options, records: QuestionRecords | None, is_users: bool) -> Any:
    # A task that grades with its own code may mean anything by its choices and targets.
    is_checked = is_users and not (config.get("process_results") or config.get("use_prompt"))
    config = config if records is None else with_questions(config, records)
    task = build_task(config, CheckedTask if is_checked else HarnessTask)
    if isinstance(task, CheckedTask):
        task.check_questions()
    check_examples(task)
    return task


def _made_up_answers(
    asker: Asker, prompting: Prompting
) -> tuple[list[Likelihood], list[list[int]]]:
    draws = np.random.default_rng(0).uniform(-2, -1, len(asker.continuations))
    written = prompting.tokenizer.encode(["0"])[0].tolist()
    return [Likelihood(draw, False) for draw in draws.tolist()], [written] * len(asker.prompts)


def _check_all_are_graded(task: Any, grader: TaskGrader) -> None:
    """The harness passes over a metric that the task's `output_type` does not have."""
    if not isinstance(task, CheckedTask) or task.OUTPUT_TYPE == "generate_until":
        return
    graded = {key.metric for key in grader.metrics}
    for name in task.aggregation():
        if name not in graded:
            raise DataError(
                f"the harness has no metric {name} for {task.OUTPUT_TYPE}; "
                "remove it from metric_list"
            )


def _warn(asker: Asker, tasks: Mapping[str, Any], label: str, labels: Mapping[str, str]) -> None:
    if asker.dropped_system_prompt:
        logger.warning(
            f"{label}: the chat template refuses a system message, so the description and "
            "system_instruction are left out, as in the harness"
        )
    for name, task in tasks.items():
        for doubt in task.doubts() if isinstance(task, CheckedTask) else ():
            logger.warning(f"{labels[name]}: {doubt}")
        if isinstance(task, CheckedTask) and shows_own_answer(task):
            logger.warning(
                f"{labels[name]}: a question may be among its own few-shot examples; to leave it "
                "out, name the same split as test_split and as fewshot_split"
            )


def _watched(metric: str | None, names: Sequence[str], label: str) -> str:
    if metric is None:
        return names[0]
    if (name := metric.removesuffix(",none")) in names:
        return name
    raise RunError(
        f'{label}.metric: the task has no metric "{metric}"; it has '
        f"{listed(names, 20)}{did_you_mean(metric, names)}"
    )
