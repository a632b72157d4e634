"""Turns each way of writing `validation.tasks` into a mapping from a name to a task's keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..tasks.config import TaskSource, is_yaml

_DEFINING_KEYS = ("task", "path", "dataset_path")


def named_tasks(given: Any) -> Any:
    """Takes a mapping, a list, or names joined by commas as on the harness's command line."""
    if isinstance(given, str | Path):
        given = [name.strip() for name in str(given).split(",")]
    if isinstance(given, Mapping):
        if isinstance(given.get("path", given.get("task")), str):
            raise ValueError("give the task a name, as in tasks: {quiz: {path: quiz.jsonl}}")
        return {name: _with_a_source(name, entry) for name, entry in given.items()}
    if not isinstance(given, list | tuple):
        return {} if given is None else given
    named = {}
    for entry in given:
        if (name := _name_of(entry)) in named:
            raise ValueError(f"{name} is listed twice; write a mapping, with a name for each task")
        named[name] = entry
    return named


def _with_a_source(name: Any, entry: Any) -> Any:
    """An entry that says nothing of where its questions are is the harness's task of that name."""
    entry = {} if entry is None else entry
    if isinstance(entry, Mapping) and not any(key in entry for key in _DEFINING_KEYS):
        return {"task": name, **entry}
    return entry


def _name_of(entry: Any) -> str:
    if isinstance(entry, TaskSource):
        entry = entry.task
    elif isinstance(entry, Mapping):
        entry = entry.get("task")
    if not (entry and isinstance(entry, str | Path)):
        raise ValueError("only the harness's tasks can be listed; write tasks: {NAME: {path: ...}}")
    return Path(entry).stem if is_yaml(str(entry)) else str(entry)
