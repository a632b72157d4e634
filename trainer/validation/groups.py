"""Finds the sets that a group's names and patterns stand for."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from ..errors import RunError, did_you_mean, listed
from ..tracking.measure import LOSS, Measure
from .config import UNLIKE, ValidationConfig


def members_of(
    group: str, patterns: Iterable[str], names: list[str], aliases: Mapping[str, str]
) -> list[str]:
    """Returns the sets, among `names`, that a group averages.

    `aliases` has each task's watched set. A pattern that matches a task takes only that one, as its
    other metrics would count the same questions again.
    """
    if group in names:
        raise RunError(f"validation.groups.{group}: a set has that name; rename the group")
    members: dict[str, None] = {}
    for pattern in patterns:
        tasks = [task for task in aliases if task == pattern or fnmatchcase(task, pattern)]
        inside = tuple(f"{task}/" for task in tasks)
        found = [n for n in names if fnmatchcase(n, pattern) and not n.startswith(inside)]
        found += [aliases[task] for task in tasks if aliases[task] in names]
        if not (found := [pattern] if pattern in names else found):
            raise RunError(f"validation.groups.{group}: {no_such_set(pattern, names)}")
        members |= dict.fromkeys(found)
    return list(members)


def check_alike(group: str, measures: Mapping[str, Measure | None]) -> None:
    kinds = {(m == LOSS, m.higher_is_better): name for name, m in measures.items() if m}
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise RunError(f"validation.groups.{group}: {first} and {second} {UNLIKE}")


def without_deferred_groups(
    config: ValidationConfig, names: list[str], aliases: Mapping[str, str]
) -> ValidationConfig:
    """Removes the groups that need a deferred set, after checking that their other sets exist."""
    groups = dict(config.groups)
    for name in filter(config.deferred_behind, config.groups):
        present = [p for p in groups.pop(name).sets if not config.deferred_match(p)]
        members_of(name, present, names, aliases)
    return config.model_copy(update={"groups": groups})


def no_such_set(name: str, names: list[str]) -> str:
    known = listed(names, 20) or "none"
    return f'no set matches "{name}" (there are: {known}){did_you_mean(name, names)}'
