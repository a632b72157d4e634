"""Finds the latest records of a run without reading all of its log, which may hold gigabytes.

The trainer's log is in order of step, so it is read from its end, and a step is found by bisection.
A damaged line is passed over here; the commands that read the whole log report it.
"""

import bisect
import itertools
import json
import mmap
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from .record import RESULT_KINDS, Record, metrics_path
from .scores import scores_folder

Log = mmap.mmap | bytes
Lines = dict[tuple[bytes, bytes], bytes]  # by kind and set, newest first

# A record's identity can be read many times faster than its whole line can be parsed.
_STEP = re.compile(rb'"step": ?(\d+)')
_KIND = re.compile(rb'"kind": ?"(\w+)"')
_SET = re.compile(rb'"set": ?("(?:[^"\\]|\\.)*")')


def last_records(run_dir: Path, count: int, kind: str | None = None) -> list[Record]:
    """Returns the log's last `count` records, or its last of one `kind`, newest first."""
    with _mapped(run_dir) as log:
        lines = _backwards(log, len(log), f'"{kind}"'.encode() if kind else b"{")
        records = (r for r in map(_parsed, lines) if r and kind in (None, r["kind"]))
        return list(itertools.islice(records, count))


def latest_scores(run_dir: Path, names: Iterable[str]) -> list[Record]:
    """Searches the log backwards until it has found each of the named sets and groups.

    Returns the latest record of each one that it met on the way, named or not.
    """
    with _mapped(run_dir) as log:
        return _scores(_latest_lines(log, 0, len(log), names))


def scores_at(run_dir: Path, steps: Mapping[str, int | None], known_until: int) -> list[Record]:
    """Like `latest_scores`, given the step of each set's latest record up to `known_until`."""
    earlier = {step for step in steps.values() if step is not None and step < known_until}
    with _mapped(run_dir) as log:
        found = _latest_lines(log, _end_of_step(log, known_until - 1), len(log), steps)
        for step in sorted(earlier, reverse=True):
            start, end = _end_of_step(log, step - 1), _end_of_step(log, step)
            found |= _latest_lines(log, start, end, steps) | found
    return _scores(found)


def latest_added_scores(run_dir: Path) -> list[Record]:
    """Returns, for each set that `heldout score` added, the last record that `read_scores` has.

    The scorer's file is in no order of step, so all of it is searched, but few lines are parsed.
    """
    history = defaultdict(list)
    path = metrics_path(scores_folder(run_dir))
    log = path.read_bytes() if path.is_file() else b""
    for line in _backwards(log, len(log), b'"set"'):
        if identity := _identity(line):
            history[identity[:2]].append((identity[2], line))
    latest: list[Record] = []
    for lines in reversed(history.values()):
        contents = (_parsed(lines[0][1]) or {}).get("fingerprint")
        by_step = (_parsed(line) for _, line in sorted(lines, key=lambda entry: -entry[0]))
        latest += itertools.islice(
            (r for r in by_step if r and r.get("fingerprint") == contents), 1
        )
    return latest


def _latest_lines(log: Log, start: int, end: int, names: Iterable[str]) -> Lines:
    missing = {json.dumps(name).encode() for name in names}
    found: Lines = {}
    reached = None
    for line in _backwards(log, end, b'"set"', start):
        if not (identity := _identity(line)):
            continue
        kind, name, step = identity
        if not missing and reached not in (None, step):  # that round has been read whole
            break
        found.setdefault((kind, name), line)
        reached = step
        if kind != b"test":
            missing.discard(name)
    return found


@contextmanager
def _mapped(run_dir: Path) -> Iterator[Log]:
    # A resume replaces the log and never truncates it, so the mapping stays valid.
    path = metrics_path(run_dir)
    if not path.is_file() or path.stat().st_size == 0:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
        yield log


def _backwards(log: Log, end: int, marker: bytes, start: int = 0) -> Iterator[bytes]:
    """Yields the whole lines of `log[start:end]` that contain `marker`, last first."""
    end = log.rfind(b"\n", 0, end) + 1  # what follows is still being written
    while (at := log.rfind(marker, start, end)) >= 0:
        end = log.rfind(b"\n", 0, at) + 1
        yield log[end : log.find(b"\n", at)]


def _end_of_step(log: Log, step: int) -> int:
    """Returns the offset of the first line whose step is later than `step`."""

    def is_later(offset: int) -> bool:
        found = _STEP.search(log, log.rfind(b"\n", 0, offset) + 1)
        return found is None or int(found[1]) > step

    return bisect.bisect_left(range(log.rfind(b"\n", 0) + 1), True, key=is_later)


def _identity(line: bytes) -> tuple[bytes, bytes, int] | None:
    """Returns the kind, the set's name as JSON and the step, if the line is a result."""
    kind, name, step = _KIND.search(line), _SET.search(line), _STEP.search(line)
    if kind and name and step and kind[1].decode() in RESULT_KINDS:
        return kind[1], name[1], int(step[1])
    return None


def _scores(lines: Lines) -> list[Record]:
    return [record for record in map(_parsed, reversed(lines.values())) if record]


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and {"kind", "step"} <= record.keys() else None
