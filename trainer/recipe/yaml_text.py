"""Parses YAML and `key=value` overrides into plain values, which `recipe.py` then validates."""

import io
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from ..errors import RunError, did_you_mean
from ..validation.task_names import named_tasks

MAX_BYTES = 2_000_000
MAX_VALUES = 200_000  # with aliases expanded
MAX_DEPTH = 20
_TAG = "tag:yaml.org,2002:"
_REMOVABLE = {"data.train": "source", "validation.sets": "set", "validation.tasks": "task"}
_ADVICE = {  # keyed by a phrase in the parser's error message
    "undefined alias": "put quotes around a value that starts with *",
    "character '\\t'": "indent with spaces, not tabs",
    "duplicate key": "keep one of them",
    "character '`'": "remove the Markdown fence",
    "mapping values are not allowed": "check the indentation, and that a plain space follows each "
    "key's colon, here and on the line above; put quotes around a value that holds a colon",
    "unhashable key": "put quotes around a template that starts with {{",
    "expected <block end>": "check the indentation",
    "could not find expected ':'": "write each option as `key: value`",
    "escape": "use single quotes around a value with backslashes",
}


def read_recipe(path: Path) -> dict[str, Any]:
    if path.is_dir():
        raise RunError(
            f"{path} is a folder, not a recipe; to resume a run give its recipe.yaml, and to "
            f"score one use `heldout eval --checkpoint {path}`"
        )
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RunError(f"{path}: a recipe may have {MAX_BYTES:,} bytes; is this a recipe?")
        values = _parse(path.read_bytes(), str(path))
    except OSError as error:
        nearest = did_you_mean(str(path), set(map(str, path.parent.glob("*.y*ml"))) - {str(path)})
        raise RunError(f"cannot read the recipe {path}: {error.strerror}{nearest}") from error
    if not isinstance(values, dict):
        raise RunError(f"{path}: a recipe is a mapping with keys such as model, data and training")
    return values


def apply_overrides(values: dict[str, Any], overrides: Iterable[str]) -> None:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise RunError(f"{override}: write an override as key=value, such as optimizer.lr=1e-4")
        # A leading * is a glob, not a YAML alias: an override has no anchor to refer to.
        value = text if text.startswith("*") else _parse(text, key)
        _assign(values, key.split("."), value, key)


def _assign(section: Any, parts: list[str], value: Any, key: str) -> Any:
    """Sets `value` at the path `parts` inside `section`, and returns the updated section.

    A section that was written in shorthand, as a bare path, is first expanded into a mapping.
    """
    if not parts:
        return value
    part, *rest = parts
    if isinstance(section, list) and part.isdecimal():
        if int(part) >= len(section):
            raise RunError(f"{key}: the list has {len(section)} entries, numbered from 0")
        section[int(part)] = _assign(section[int(part)], rest, value, key)
        return section
    if type(section) in (int, float) and key.endswith(f".weight.{part}"):
        section = {"0": section}  # a plain weight is short for a schedule of one step
    where = key.rsplit(".", len(parts))[0]
    if not isinstance(section, dict):
        section = _in_full(section, where)
    what = _REMOVABLE.get(where) if value is None and not rest else None
    if what and not (where == "data.train" and "path" in section):
        if part not in section:
            raise RunError(f"{key}: there is no such {what} to remove{did_you_mean(part, section)}")
        del section[part]
    else:
        section[part] = _assign(section.get(part), rest, value, key)
    return section


def _in_full(shorthand: Any, key: str) -> dict[str, Any]:
    """Returns the mapping that the value of `key` is short for."""
    if shorthand is None or shorthand is True:
        return {}
    if key == "validation.tasks":
        try:
            return dict(named_tasks(shorthand))
        except (TypeError, ValueError) as error:
            raise RunError(f"{key}: {error}") from None
    if key.rpartition(".")[0] == "validation.tasks":
        return {"task": shorthand}
    return {"prompts" if key == "validation.samples" else "path": shorthand}


def as_yaml(values: dict[str, Any]) -> str:
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.dump(values, text)
    return text.getvalue()


def _parse(text: str | bytes, where: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    too_deep = f"{where}: a recipe may nest {MAX_DEPTH} levels deep"
    too_many = f"{where}: a recipe may have {MAX_VALUES:,} values, with aliases"
    # Parsing too many values would take seconds, so first estimate their number from separators.
    if sum(map(os.fsencode(text).count, b"\n,:")) > MAX_VALUES:
        raise RunError(too_many)
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        pending: list[tuple[Node, int]] = [(root, 1)]
        for seen, (node, depth) in enumerate(pending):  # grows as it goes, following aliases
            if depth > MAX_DEPTH:
                raise RunError(too_deep)
            if max(seen, len(pending)) > MAX_VALUES:
                raise RunError(too_many)
            pending += [(child, depth + 1) for child in _children(node)]
        # The JSON round trip copies aliased values, so overriding one leaves the others alone.
        return json.loads(json.dumps(yaml.constructor.construct_document(root)))
    except RecursionError:
        raise RunError(too_deep) from None
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = str(error.problem).split(" with value ")[0]
        advice = next((f"; {text}" for sign, text in _ADVICE.items() if sign in cause), "")
        raise RunError(f"{where}{line}: not valid YAML: {cause}{advice}") from error
    except (YAMLError, TypeError, ValueError) as error:
        raise RunError(f"{where}: not valid YAML: {str(error).splitlines()[0]}") from error


def _children(node: Node) -> list[Node]:
    """Returns the children of `node`, and tags keys and dates so that they load as typed text."""
    if node.tag == f"{_TAG}timestamp":
        node.tag = f"{_TAG}str"
    if isinstance(node, MappingNode):
        for key, _ in node.value:
            if isinstance(key, ScalarNode) and key.tag != f"{_TAG}merge":
                key.tag = f"{_TAG}str"  # a set named 1.10 or 007 keeps its name
        return [child for pair in node.value for child in pair]
    return list(node.value) if isinstance(node, SequenceNode) else []
