"""Finds the configs that a name or a YAML stands for: of one task, or of a group's tasks.

The harness's `TaskManager` would also download each dataset and import each `!function` as it goes,
before the recipe's keys could be applied or the code refused. So only its index is used.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path

import yaml
from lm_eval.config.group import AggMetricConfig, GroupConfig
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from ...data.errors import DataError
from ..errors import did_you_mean
from .config import Options, is_yaml
from .trust import HARNESS_TASKS, is_of_harness, refuse_code_in_file

_GROUP_KEYS = {key.name for key in fields(GroupConfig)}
_DEEPEST = 20  # groups within groups


@dataclass(frozen=True)
class TaskDefinition:
    name: str
    config: Options
    is_of_harness: bool = False


@dataclass(frozen=True)
class GroupDefinition:
    """A group, or a tag, which is a group with no aggregate."""

    name: str
    members: list["TaskDefinition | GroupDefinition"]
    aggregates: list[AggMetricConfig] = field(default_factory=list)
    is_of_harness: bool = True


Definition = TaskDefinition | GroupDefinition


def walk(definition: Definition) -> Iterator[Definition]:
    yield definition
    if isinstance(definition, GroupDefinition):
        for member in definition.members:
            yield from walk(member)


def tasks_in(definition: Definition) -> list[TaskDefinition]:
    return [each for each in walk(definition) if isinstance(each, TaskDefinition)]


def find_definition(name: str, *, is_trusted: bool) -> Definition:
    if not is_yaml(name):
        return _Finder(None, is_trusted).named(name, {}, 0)
    path = Path(name).expanduser()
    if not path.is_file():
        where = "" if path.is_absolute() else f" (looked in {Path.cwd()})"
        raise DataError(f'no file "{name}"{where}')
    return _Finder(path.parent, is_trusted).in_file(path, {}, 0)


class _Finder:
    def __init__(self, folder: Path | None, is_trusted: bool) -> None:
        """The YAMLs in `folder` come before the harness's, as with its `--include_path`."""
        self._folder = folder
        self._is_trusted = is_trusted
        self._beside: dict[str, Entry] | None = None

    def named(self, name: str, overrides: Options, depth: int) -> Definition:
        if (entry := self._entry(name)) is None:
            hint = did_you_mean(name, [*(self._beside or ()), *_harness_index()])
            if not hint and Path(name).suffix:
                hint = "; give a file of questions as path"
            raise DataError(
                f'the harness has no task, group or tag "{name}"'
                f"{hint or '; `lm-eval ls tasks` lists them'}"
            )
        if entry.kind == Kind.TAG:
            members = [self.named(each, overrides, depth + 1) for each in sorted(entry.tags)]
            return GroupDefinition(name, members)
        return self.in_file(entry.yaml_path, overrides, depth)

    def in_file(self, path: Path, overrides: Options, depth: int) -> Definition:
        keys = self._load(path)
        if "group" in keys and "class" not in keys and not _is_old_style_tag(keys):
            return self._group(keys, overrides, depth, is_of_harness(path))
        if not isinstance(name := keys.get("task") or path.stem, str):
            raise DataError(f"{path}: task must be a name; for a list of tasks, add group: NAME")
        return TaskDefinition(name, keys | overrides, is_of_harness(path))

    def _group(
        self, keys: Options, overrides: Options, depth: int, is_built_in: bool
    ) -> Definition:
        if depth > _DEEPEST:
            raise DataError(
                f'the group "{keys["group"]}" contains itself; remove it from its tasks'
            )
        config = GroupConfig(**{key: keys[key] for key in keys.keys() & _GROUP_KEYS})
        shared = {key: value for key, value in keys.items() if key not in _GROUP_KEYS} | overrides
        members = [self._member(each, shared, depth + 1, is_built_in) for each in config.task or ()]
        if not members:
            raise DataError(f'the group "{config.group}" has no tasks; list them under task')
        aggregates = config.aggregate_metric_list or []
        return GroupDefinition(str(config.group), members, aggregates, is_built_in)

    def _member(self, member: object, shared: Options, depth: int, is_built_in: bool) -> Definition:
        if isinstance(member, str):
            return self.named(member, shared, depth)
        if not isinstance(member, dict) or not {"group", "task"} & member.keys():
            raise DataError(
                f"a group's member must be a name, or have task or group: {member!r:.80}"
            )
        kind = "group" if "group" in member else "task"
        name, rest = str(member[kind]), {key: member[key] for key in member if key != kind}
        if self._entry(name):
            return self.named(name, shared | rest, depth)
        if kind == "group":
            return self._group(member, shared, depth, is_built_in)
        if not {"dataset_path", "custom_dataset"} & {*shared, *rest}:
            return self.named(name, shared, depth)  # raises, since nothing here defines it
        return TaskDefinition(name, shared | rest, is_built_in)

    def _entry(self, name: str) -> Entry | None:
        if self._beside is None:
            self._beside = _index_of(sorted(self._folder.glob("*.y*ml")) if self._folder else [])
        if name in self._beside:
            return self._beside[name]
        # Indexing all of the harness takes ten seconds, and most tasks are in a file of their name.
        entry = _index_of(_harness_files().get(name, [])).get(name)
        return entry if entry and entry.kind != Kind.TAG else _harness_index().get(name)

    def _load(self, path: Path) -> Options:
        self._check(path.resolve(), ())
        try:
            return dict(load_yaml(path))
        except Exception as error:  # A `!function` imports a module, which may fail in any way.
            raise DataError(f"{path}: cannot be loaded ({type(error).__name__}: {error})") from None

    def _check(self, path: Path, includers: tuple[Path, ...]) -> None:
        """Reads a YAML and those that it includes, without importing anything."""
        if path in includers:
            raise DataError(f"{path} includes itself; remove the include")
        try:
            keys = load_yaml(path, resolve_func=False, recursive=False)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise DataError(f"{path}:{line}: not valid YAML ({error.problem})") from None
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise DataError(f"{path}: cannot be read as a task's YAML ({error})") from None
        if not self._is_trusted:
            refuse_code_in_file(path, keys)
        included = keys.get("include", [])
        for other in included if isinstance(included, list) else [included]:
            self._check((path.parent / str(other)).resolve(), (*includers, path))


def _is_old_style_tag(keys: Options) -> bool:
    """Before `tag`, a task's YAML listed the groups that it belonged to under `group`."""
    return isinstance(keys.get("task"), str) and "doc_to_text" in keys


def _index_of(paths: list[Path]) -> dict[str, Entry]:
    index: dict[str, Entry] = {}
    for path in paths:
        with suppress(Exception):  # Not every YAML is a task.
            TaskIndex.process_cfg(load_yaml(path, resolve_func=False), path, index)
    return index


@cache
def _harness_files() -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for path in sorted(HARNESS_TASKS.rglob("*.yaml"), key=Path.as_posix):
        files.setdefault(path.stem.removeprefix("_"), []).append(path)
    return files


@cache
def _harness_index() -> dict[str, Entry]:
    return dict(TaskManager().task_index)
