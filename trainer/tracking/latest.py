"""Finds the latest records of a run without reading all of its log, which may hold gigabytes.

A damaged line is passed over here; the commands that read the whole log report it.
"""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ...checkpointing.atomic import naming
from .log_search import KIND, SET, blocks_backwards, end_of_step, lines_backwards, size_of, step_in
from .record import RESULT_KINDS, Record, metrics_path, parse_record
from .scores import scores_folder

Found = dict[tuple[bytes, bytes], Record]  # by kind and set, newest first

_READ_CLOSELY_BYTES = 1 << 24


def last_records(run_dir: Path, count: int, kind: str | None = None) -> list[Record]:
    """Returns the log's last `count` records, or its last of one `kind`, newest first."""
    with _opened(run_dir) as log:
        lines = _lines(log, f'"{kind}"'.encode() if kind else b"{")
        return list(itertools.islice(_records(lines, kind), count))


def last_loss(run_dir: Path, up_to: float = math.inf) -> tuple[int, str] | None:
    """Returns the step and the loss, as text, of the last update that is logged up to that step."""
    with _opened(run_dir) as log:
        # No trainer is writing, so a last line with no newline is whole, as an editor may leave it.
        lines = _lines(log, b'"train"', ending=b"\n")
        last = next(_records((x for x in lines if (step_in(x) or 0) <= up_to), "train"), None)
    return (last["step"], repr(last.get("loss"))) if last else None


def latest_scores(run_dir: Path, names: Iterable[str]) -> list[Record]:
    """Searches the log backwards until it has found each of the named sets and groups.

    Returns the latest record of each one that it met on the way, named or not.
    """
    with _opened(run_dir) as log:
        found = _latest(log, 0, size_of(log), names) if log else {}
    return list(reversed(found.values()))


def scores_at(run_dir: Path, steps: Mapping[str, int | None], known_until: int) -> list[Record]:
    """Like `latest_scores`, given the step of each set's latest record up to `known_until`."""
    earlier = {step for step in steps.values() if step is not None and step < known_until}
    with _opened(run_dir) as log:
        if log is None:
            return []
        found = _latest(log, end_of_step(log, known_until - 1), size_of(log), steps)
        for step in sorted(earlier, reverse=True):
            start, end = end_of_step(log, step - 1), end_of_step(log, step)
            found |= _latest(log, start, end, steps) | found
    return list(reversed(found.values()))


def latest_added_scores(run_dir: Path) -> list[Record]:
    """Returns, for each set that `heldout score` added, the last record that `read_scores` has.

    The scorer's file is in no order of step, so all of it is searched, but few lines are parsed.
    """
    history = defaultdict(list)
    with _opened(scores_folder(run_dir)) as log:
        for line in _lines(log, b'"set"'):
            if identity := _identity(line):
                history[identity[:2]].append((identity[2], line))
    latest: list[Record] = []
    for lines in reversed(history.values()):
        last = next(filter(None, (_parsed(line) for _, line in lines)), {})
        by_step = (_parsed(line) for _, line in sorted(lines, key=lambda entry: -entry[0]))
        latest += itertools.islice(
            (r for r in by_step if r and r.get("fingerprint") == last.get("fingerprint")), 1
        )
    return latest


def _latest(log: BinaryIO, start: int, end: int, names: Iterable[str]) -> Found:
    missing = {json.dumps(name).encode() for name in names}
    found: Found = {}
    reached = None
    for offset, block in blocks_backwards(log, start, end):
        # A set that was never scored takes the search to the log's first line.
        is_far = end - offset > _READ_CLOSELY_BYTES
        if missing and is_far and missing.isdisjoint(SET.findall(block)):
            continue
        for line in lines_backwards(block, b'"set"'):
            if not (identity := _identity(line)):
                continue
            kind, name, step = identity
            if not missing and reached not in (None, step):  # that round has been read whole
                return found
            if (kind, name) not in found and (record := _parsed(line)):
                found[kind, name] = record
                if kind != b"test":
                    missing.discard(name)
            reached = step
    return found


@contextmanager
def _opened(run_dir: Path) -> Iterator[BinaryIO | None]:
    path = metrics_path(run_dir)
    if not path.is_file():
        yield None
        return
    with naming(path), path.open("rb") as file:
        yield file


def _lines(log: BinaryIO | None, marker: bytes, ending: bytes = b"") -> Iterator[bytes]:
    """Yields the lines that contain `marker`, last first, as if the log had `ending` after it."""
    for _, block in blocks_backwards(log, 0, size_of(log)) if log else ():
        yield from lines_backwards(block + ending, marker)


def _records(lines: Iterable[bytes], kind: str | None) -> Iterator[Record]:
    return (record for record in map(_parsed, lines) if record and kind in (None, record["kind"]))


def _identity(line: bytes) -> tuple[bytes, bytes, int] | None:
    """Returns the kind, the set's name as JSON and the step, if the line is a result."""
    kind, name, step = KIND.search(line), SET.search(line), step_in(line)
    if kind and name and step is not None and kind[1].decode() in RESULT_KINDS:
        return kind[1], name[1], step
    return None


def _parsed(line: bytes) -> Record | None:
    try:
        return parse_record(line, needs_details=False)
    except ValueError:
        return None
