"""Lays the recipe's keys over a task's own, and checks the result before any data is loaded."""

import logging
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import fields

from lm_eval.api.registry import aggregation_registry, filter_registry
from lm_eval.api.samplers import SAMPLER_REGISTRY
from lm_eval.api.task import ALL_OUTPUT_TYPES
from lm_eval.config.task import FewshotConfig, TaskConfig

from ...data.errors import DataError
from ..errors import did_you_mean
from .config import MAX_REPEATS, Options, TaskSource
from .definitions import TaskDefinition
from .generation import merged_generation_kwargs
from .templates import check_syntax

logger = logging.getLogger(__name__)

_MERGED_KEYS = ("metadata", "fewshot_config", "dataset_kwargs")
_UNUSED_KEYS = ("tag", "group", "task_list")
_KEYS_OF_A_CLASS = {"num_fewshot", "generation_kwargs", "metadata"}
_GENERATION_KEYS = ("generation_kwargs", "think_end_token")


def task_config(definition: TaskDefinition, source: TaskSource, label: str) -> Options:
    own = {key: value for key, value in definition.config.items() if key not in _UNUSED_KEYS}
    own, given = deepcopy(own), deepcopy(source.harness_keys())
    if not isinstance(own.get("metadata"), dict):
        own["metadata"] = {}
    if definition.is_of_harness and own.get("num_fewshot") == 0 and given.pop("num_fewshot", 0):
        logger.warning(
            f"{label}: num_fewshot is ignored, as the harness fixes it at 0 for this task"
        )
    if given.get("dataset_path", own.get("dataset_path")) != own.get("dataset_path"):
        own |= {"dataset_name": None, "dataset_kwargs": None, "custom_dataset": None}
    for key in given.keys() & _MERGED_KEYS:
        given[key] = (own.get(key) or {}) | given[key]
    generation_kwargs = given.pop("generation_kwargs", None)
    config = own | given | {"task": definition.name}
    if source.definition() is None and "doc_to_choice" in config:
        config.setdefault("output_type", "multiple_choice")
    if config.setdefault("output_type", "generate_until") == "loglikelihood_rolling":
        config.setdefault("doc_to_text", "")
    if generation_kwargs is not None and config["output_type"] == "generate_until":
        own_kwargs = own.get("generation_kwargs") or {}
        config["generation_kwargs"] = merged_generation_kwargs(own_kwargs, generation_kwargs)
    if "class" not in config:
        _check(config, has_files=source.files() is not None)
    elif source.files():
        raise DataError("this task loads its data with its own code, so path cannot replace it")
    elif fixed := sorted(source.harness_keys().keys() - _KEYS_OF_A_CLASS):
        raise DataError(
            f"this task is a Python class, which decides its {fixed[0]}; remove the key"
        )
    return config


def check_keys_are_used(source: TaskSource, configs: list[Options]) -> None:
    if any(config["output_type"] == "generate_until" for config in configs):
        return
    for key in _GENERATION_KEYS:
        if getattr(source, key) is not None:
            raise DataError(
                f"{key} is for a task in which the model writes, but this one is "
                f"{configs[0]['output_type']}; remove it, or set output_type: generate_until"
            )


def _check(config: Options, *, has_files: bool) -> None:
    for key in config:
        _check_name("key", key, [each.name for each in fields(TaskConfig)])
    for key in config.get("fewshot_config") or ():
        _check_name("fewshot_config key", key, [each.name for each in fields(FewshotConfig)])
    _check_name("output_type", config["output_type"], ALL_OUTPUT_TYPES)
    _check_name("sampler", (config.get("fewshot_config") or {}).get("sampler"), SAMPLER_REGISTRY)
    for key, least in (("num_fewshot", 0), ("repeats", 1)):
        if (count := config.get(key)) is not None and (type(count) is not int or count < least):
            raise DataError(f"{key} is {count!r:.40}; give a whole number from {least}, unquoted")
    if (config.get("repeats") or 1) > MAX_REPEATS:
        raise DataError(f"repeats is over the limit of {MAX_REPEATS:,}; lower it")
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        raise DataError("it asks about images or audio, and only text can be scored")
    needed = [] if config.get("use_prompt") else ["doc_to_text", "doc_to_target"]
    if needed and config["output_type"] == "multiple_choice":
        needed.append("doc_to_choice")
    for key in needed:
        if config.get(key) is None:
            raise DataError(
                f'{key} is missing; give a field\'s name, or a template like "{{{{q}}}}"'
            )
    if not has_files:
        if not (config.get("dataset_path") or config.get("custom_dataset")):
            raise DataError("it names no questions; give path, or dataset_path")
        if not (config.get("test_split") or config.get("validation_split")):
            raise DataError("test_split is missing; name the split of the dataset to score")
    check_syntax(config)
    _check_grading(config)


def _check_grading(config: Options) -> None:
    for entry in config.get("metric_list") or ():
        if not isinstance(entry, dict) or "metric" not in entry:
            raise DataError(f"write each of metric_list as {{metric: NAME}}, not {entry!r:.80}")
        _check_name("aggregation", entry.get("aggregation"), aggregation_registry)
        if isinstance(better := entry.get("higher_is_better"), str):
            raise DataError(f"higher_is_better is {better!r:.40}; give true or false, unquoted")
    names = []
    for entry in config.get("filter_list") or ():
        match entry:
            case {"name": name, "filter": [*steps]} if all(
                isinstance(step, dict) and "function" in step for step in steps
            ):
                names.append(name)
                for step in steps:
                    _check_name("filter function", step["function"], filter_registry)
            case _:
                raise DataError(
                    "write each of filter_list as {name: NAME, filter: [{function: NAME}]}, "
                    f"not {entry!r:.80}"
                )
    if len(set(names)) < len(names):
        raise DataError("two of filter_list have the same name; rename one")


def _check_name(kind: str, name: object, known: Iterable[str]) -> None:
    if isinstance(name, str) and name not in (names := sorted(known)):
        hint = did_you_mean(name, names) or f"; it has {', '.join(names)}"
        raise DataError(f'the harness has no {kind} "{name}"{hint}')
