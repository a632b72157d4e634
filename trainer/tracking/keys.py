"""Turns a record into points on a dashboard. Every dashboard key is derived here."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .record import Record

BY_SAMPLES = "by_samples"
# The first part of every other key.
BY_STEP = ("train", "validation", "group", "test", "blend", "steering", "marks")

_MARKS = {"blend": "marks/stage", "branch": "marks/branch"}
_ACTIONS = {"raise": 1, "hold": 0, "lower": -1}

# Comet truncates keys at 100 characters, and a key holds at most two user-chosen names.
_LONGEST_NAME = 40
_PLAIN = re.compile(r"\w[\w.\-]*")
_DERIVED = re.compile(r".*-[0-9a-f]{8}", re.IGNORECASE)


class Point(NamedTuple):
    key: str
    x: int  # the step or, for a key under BY_SAMPLES, the training samples consumed
    value: float


def safe_name(name: str, *, ignores_case: bool = False) -> str:
    """Returns `name` if every dashboard accepts it, or else a readable stem followed by a hash.

    The hash keeps different names apart. Set `ignores_case` for a dashboard that would otherwise
    merge two names that differ only in case.
    """
    plain = len(name) <= _LONGEST_NAME and _PLAIN.fullmatch(name) and not _DERIVED.fullmatch(name)
    if plain and not (ignores_case and name != name.casefold()):
        return name
    stem = re.sub(r"\W+", "_", name).strip("_")[: _LONGEST_NAME - 9] or "_"
    return f"{stem}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def series(record: Record, *, ignores_case: bool = False) -> str:
    """Returns the prefix of the keys of `record`, such as `train` or `validation/code`."""
    kind: str = record["kind"]
    if kind == "test" or "set" not in record:
        return kind
    return f"{kind}/{safe_name(record['set'], ignores_case=ignores_case)}"


def points(record: Record, *, ignores_case: bool = False) -> Iterator[Point]:
    """Yields each number in `record` against the step, then the loss against training samples."""
    prefix, step = series(record, ignores_case=ignores_case), record["step"]
    fields = {name: value for name, value in record.items() if name != "step"}
    if record["kind"] in _MARKS:
        yield Point(_MARKS[record["kind"]], step, 1)
    if record["kind"] == "steering":  # a dashboard plots neither words nor booleans
        fields["action"] = _ACTIONS[record["action"]]
        fields["out_of_reach"] = int(record["out_of_reach"])
    for path, value in leaves(fields):
        if isinstance(value, int | float):
            names = (safe_name(name, ignores_case=ignores_case) for name in path)
            yield Point("/".join([prefix, *names]), step, value)
    samples = record.get(
        "consumed_samples" if record["kind"] == "train" else "consumed_train_samples"
    )
    if samples is not None and record.get("loss") is not None:
        yield Point(f"{BY_SAMPLES}/{prefix}/loss", samples, record["loss"])


def flat_params(params: Mapping[str, Any]) -> dict[str, Any]:
    return {".".join(map(safe_name, path)): value for path, value in leaves(params)}


def leaves(tree: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from (((name, *path), leaf) for path, leaf in leaves(value))
        else:
            yield (name,), value
