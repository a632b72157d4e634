"""Reads an even selection of a long log's records, in a small part of the time that all take."""

import re
from array import array
from collections import defaultdict
from pathlib import Path

from ...checkpointing.atomic import naming
from .log_search import KIND, SET
from .record import LONGEST_LINE, Record, metrics_path, records_from

_MOST_IN_ALL, _MOST_OF_EACH, _FEWEST_OF_EACH = 6000, 1000, 5
_DECISIONS = (b"blend", b"steering")  # each of these says where a share changed
# How a trainer begins each line. Matching that is twice as fast as searching for each field.
_START = re.compile(rb'\{"kind": "(\w+)", "step": \d+, (?:"set": ("[^"\\]*")|(?="grad_norm"))')


def read_thinned(run_dir: Path) -> list[Record]:
    """Returns evenly spaced records of each set and of training, with their first and last.

    Every change of the blend is among them too.
    """
    path = metrics_path(run_dir)
    offsets: dict[tuple[bytes | None, ...], array[int]] = defaultdict(lambda: array("q"))
    with naming(path), path.open("rb", buffering=1 << 20) as file:
        offset = 0
        while line := file.readline(LONGEST_LINE):
            if not line.endswith(b"\n") and len(line) < LONGEST_LINE:
                offsets[()].append(offset)  # it may be torn, so it is nobody's last record
                break  # what a writer adds now is the rest of that line
            if start := _START.match(line):
                offsets[start.groups()].append(offset)
            else:
                kind, name = KIND.search(line), SET.search(line)
                offsets[kind and kind[1], name and name[1]].append(offset)
            offset += len(line)
    most = min(max(_MOST_IN_ALL // max(len(offsets), 1), _FEWEST_OF_EACH), _MOST_OF_EACH)
    chosen: set[int] = set()
    for series, found in offsets.items():
        count = _MOST_OF_EACH if series[:1] == (b"train",) else most
        if len(found) <= count or series[0] in _DECISIONS:
            chosen.update(found)
        else:
            chosen.update(found[(len(found) - 1) * i // (count - 1)] for i in range(count))
    with naming(path), path.open("rb") as file:
        return [r for at in sorted(chosen) for _, r in records_from(file, at, at + 1)]
