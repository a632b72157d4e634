"""Parses YAML and `key=value` overrides into plain values, which `recipe.py` then validates."""

import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from ..errors import RunError, did_you_mean
from ..validation.task_names import named_tasks
from .messages import shorten

MAX_BYTES = 2_000_000
MAX_VALUES = 200_000  # with aliases expanded
MAX_CHARACTERS = 50_000_000  # with aliases expanded
MAX_DEPTH = 20
MAX_DIGITS = 4300  # as many as Python converts
_ALIASED_CHARACTERS = 1000  # a text this long is written only once
# The parser lets these through, as for `!!bool maybe` or an escape past the end of Unicode.
_PARSER_SLIPS = (AssertionError, LookupError, OverflowError, TypeError, ValueError)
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
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)  # a pipe has no size to ask for
    except OSError as error:
        nearest = did_you_mean(str(path), set(map(str, path.parent.glob("*.y*ml"))) - {str(path)})
        raise RunError(f"cannot read the recipe {path}: {error.strerror}{nearest}") from error
    if len(content) > MAX_BYTES:
        raise RunError(f"{path}: a recipe may have {MAX_BYTES:,} bytes; is this a recipe?")
    if not isinstance(values := _parse(content, str(path)), dict):
        raise RunError(f"{path}: a recipe is a mapping with keys such as model, data and training")
    return values


def apply_overrides(values: dict[str, Any], overrides: Iterable[str]) -> None:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            advice = "write an override as key=value, such as optimizer.lr=1e-4"
            raise RunError(f"{shorten(override)}: {advice}")
        if key.count(".") >= MAX_DEPTH:
            raise RunError(f"{shorten(key)}: a recipe may nest {MAX_DEPTH} levels deep")
        # A leading * is a glob, not a YAML alias: an override has no anchor to refer to.
        value = text if text.startswith("*") else _parse(text, shorten(key))
        _assign(values, key.split("."), value, key)


def _assign(section: Any, parts: list[str], value: Any, key: str) -> Any:
    """Sets `value` at the path `parts` inside `section`, and returns the updated section.

    A section that was written in shorthand, as a bare path, is first expanded into a mapping.
    """
    if not parts:
        return value
    part, *rest = parts
    if isinstance(section, list) and part.isdecimal():
        if len(part) > MAX_DIGITS or int(part) >= len(section):
            raise RunError(f"{shorten(key)}: the list has {len(section)} entries, numbered from 0")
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
            hint = did_you_mean(part, section)
            raise RunError(f"{shorten(key)}: there is no such {what} to remove{hint}")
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
    yaml.width = MAX_BYTES  # ruamel changes some texts when it folds them into lines
    yaml.dump(_with_shared_texts(values, {}), text)
    return text.getvalue()


def _with_shared_texts(value: Any, texts: dict[str, str]) -> Any:
    """Makes an alias of each repeat of a long text, such as the chat template of many sets.

    Written out in full, they could make the file too large to read back.
    """
    if isinstance(value, dict):
        return {key: _with_shared_texts(item, texts) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_shared_texts(item, texts) for item in value]
    if isinstance(value, str) and len(value) >= _ALIASED_CHARACTERS:
        shared = DoubleQuotedScalarString(value, anchor=f"text{len(texts)}")
        return texts.setdefault(value, shared)
    return value


def _parse(text: str | bytes, where: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    too_deep = f"{where}: a recipe may nest {MAX_DEPTH} levels deep"
    too_many = f"{where}: a recipe may have {MAX_VALUES:,} values, with aliases"
    # Parsing too many values would take seconds, so first estimate their number from separators.
    content = text if isinstance(text, bytes) else text.encode(errors="replace")
    if sum(map(content.count, b"\n,:")) > MAX_VALUES:
        raise RunError(too_many)
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        pending: list[tuple[Node, int]] = [(root, 1)]
        characters = 0
        for seen, (node, depth) in enumerate(pending):  # grows as it goes, following aliases
            if depth > MAX_DEPTH:
                raise RunError(too_deep)
            if max(seen, len(pending)) > MAX_VALUES:
                raise RunError(too_many)
            place = f"{where}, line {node.start_mark.line + 1}"
            if node.tag == f"{_TAG}int" and len(node.value) > MAX_DIGITS:
                raise RunError(f"{place}: a number may have {MAX_DIGITS:,} digits")
            characters += len(node.value) if isinstance(node, ScalarNode) else 0
            if characters > MAX_CHARACTERS:
                raise RunError(
                    f"{place}: aliases take the recipe over the limit of {MAX_CHARACTERS:,} "
                    "characters; repeat this value less often"
                )
            pending += [(child, depth + 1) for child in _children(node)]
        # The JSON round trip copies aliased values, so overriding one leaves the others alone.
        return json.loads(json.dumps(yaml.constructor.construct_document(root)))
    except RecursionError:
        raise RunError(too_deep) from None
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = str(error.problem).split(" with value ")[0]
        advice = next((f"; {text}" for sign, text in _ADVICE.items() if sign in cause), "")
        raise RunError(f"{where}{line}: not valid YAML: {shorten(cause)}{advice}") from error
    except (YAMLError, *_PARSER_SLIPS) as error:
        cause = str(error).partition("\n")[0] or "a value does not suit its tag"
        raise RunError(f"{where}: not valid YAML: {shorten(cause)}") from error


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
