"""Refuses a task that would run code, other than the harness's own, without `trust_remote_code`."""

from pathlib import Path

import lm_eval.api.metrics  # fills the registry
import lm_eval.tasks
import yaml
from lm_eval.api.registry import metric_registry

from ...data.errors import DataError
from ..errors import did_you_mean
from .config import Options

HARNESS_TASKS = Path(lm_eval.tasks.__file__).resolve().parent
_ADVICE = "if you trust it, set trust_remote_code: true on this task"
_PLAIN_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq", "map")
}


def is_of_harness(path: Path) -> bool:
    return path.resolve().is_relative_to(HARNESS_TASKS)


def refuse_code_in_file(path: Path, keys: Options) -> None:
    """Checks one YAML. Every file is checked, so that none can undo another's `unsafe_code`."""
    _refuse_unsafe(keys)
    if is_of_harness(path):
        return
    for event in yaml.parse(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if (tag := getattr(event, "tag", None)) not in _PLAIN_TAGS:
            line = event.start_mark.line + 1
            raise DataError(f"{path}:{line}: {tag} runs Python code; {_ADVICE}")


def refuse_code_in_config(config: Options) -> None:
    _refuse_unsafe(config)
    if config.get("use_prompt"):
        raise DataError(f"use_prompt runs templates outside the sandbox; {_ADVICE}")
    if config.get("dataset_path") == "pandas":
        raise DataError(f"dataset_path: pandas reads pickles, which can run code; {_ADVICE}")
    arguments = {*config["metadata"], *(config.get("dataset_kwargs") or ())}  # of `custom_dataset`
    if config.get("custom_dataset") and {"pretrained", "tokenizer"} & arguments:
        raise DataError(f"this task runs any code of the tokenizer that it is given; {_ADVICE}")
    if config.get("process_results") or "class" in config:
        return  # Its own code grades, and metric_list only names the results.
    for entry in config.get("metric_list") or ():
        name = entry["metric"]
        if isinstance(name, str) and (entry.get("hf_evaluate") or name not in metric_registry):
            raise DataError(
                f'the metric "{name}" would be downloaded as code by the `evaluate` library; '
                f"{_ADVICE}{did_you_mean(name, set(metric_registry) - {name})}"
            )


def _refuse_unsafe(keys: Options) -> None:
    if keys.get("unsafe_code"):
        raise DataError(f"it is marked unsafe_code, as it runs what the model writes; {_ADVICE}")
