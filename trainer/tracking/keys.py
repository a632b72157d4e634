"""Turns a record into points on a dashboard. Every dashboard key is derived here."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .measure import LOSS, Measure, value_of
from .record import Record

BY_SAMPLES = "by_samples"
# The first part of every other key.
BY_STEP = (
    *("train", "validation", "group", "test", "blend", "steering", "marks"),
    *("task", "task_group", "sample"),
)

_MARKS = {"blend": "marks/stage", "branch": "marks/branch"}
_ACTIONS = {"raise": 1, "hold": 0, "lower": -1}

# Comet truncates keys at 100 characters, and a key holds at most two user-chosen names.
_LONGEST_NAME = 40
_LONGEST_PATH = 65  # of a task's names, which keep their slashes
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


def _safe_path(name: str, ignores_case: bool) -> str:
    path = "/".join(safe_name(part, ignores_case=ignores_case) for part in name.split("/"))
    return path if len(path) <= _LONGEST_PATH else safe_name(name, ignores_case=ignores_case)


def series(record: Record, *, ignores_case: bool = False) -> str:
    """Returns the prefix of the keys of `record`, such as `train` or `task/quiz/acc`."""
    kind: str = record["kind"]
    if kind == "test" or "set" not in record:
        return kind
    if kind == "sample":
        return f"sample/{record['set'].rpartition('/')[2]}"
    if Measure.of(record) != LOSS:
        # Groups of tasks have a prefix of their own, so that no chart of `group/*` mixes units.
        prefix = "task_group" if kind == "group" else kind
        return f"{prefix}/{_safe_path(record['set'], ignores_case)}"
    return f"{kind}/{safe_name(record['set'], ignores_case=ignores_case)}"


def points(record: Record, *, ignores_case: bool = False) -> Iterator[Point]:
    """Yields each number in `record` against the step, then its score against training samples."""
    if record["kind"] == "sample":  # each dashboard has its own way to show text
        return
    prefix, step = series(record, ignores_case=ignores_case), record["step"]
    measure = Measure.of(record)
    left_out = {"step", *measure.labels()}
    fields = {name: value for name, value in record.items() if name not in left_out}
    if measure != LOSS and record.get("max_regression") is not None:
        fields["delta_limit"] = measure.badness(record["max_regression"])  # to draw with `delta`
    if record["kind"] in _MARKS:
        yield Point(_MARKS[record["kind"]], step, 1)
    if record["kind"] == "steering":  # a dashboard plots neither words nor booleans
        fields["action"] = _ACTIONS[record["action"]]
        fields["out_of_reach"] = int(record["out_of_reach"])
    if loads := fields.pop("expert_load", None):  # nor lists: the busiest expert over the mean
        fields["expert_imbalance"] = {name: max(load) * len(load) for name, load in loads.items()}
    for path, value in leaves(fields):
        if isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**1023):
            names = (safe_name(name, ignores_case=ignores_case) for name in path)
            yield Point("/".join([prefix, *names]), step, value)
    samples = record.get(
        "consumed_samples" if record["kind"] == "train" else "consumed_train_samples"
    )
    if samples is not None and (score := value_of(record)) is not None:
        yield Point(f"{BY_SAMPLES}/{prefix}/{measure.field}", samples, score)


def flat_params(params: Mapping[str, Any]) -> dict[str, Any]:
    return {".".join(map(safe_name, path)): value for path, value in leaves(params)}


def leaves(tree: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from (((name, *path), leaf) for path, leaf in leaves(value))
        else:
            yield (name,), value
