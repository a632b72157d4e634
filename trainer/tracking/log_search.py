"""Finds lines in a log without parsing it, as it may hold gigabytes.

The trainer's log is in order of step, so it is read from its end, and a step is found by bisection.
It is never mapped into memory: a resume truncates it, which would kill a reader with SIGBUS.
"""

import bisect
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

from .record import LONGEST_LINE, lines_from

_BLOCK_BYTES = 1 << 20

# A record's identity can be read many times faster than its whole line can be parsed.
STEP = re.compile(rb'"step": ?(\d{1,19})\b')
KIND = re.compile(rb'"kind": ?"(\w+)"')
SET = re.compile(rb'"set": ?("[^"\\\n]*(?:\\.[^"\\\n]*)*")')


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def step_in(line: bytes) -> int | None:
    found = STEP.search(line)
    return int(found[1]) if found else None


def blocks_backwards(file: BinaryIO, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and the bytes of runs of whole lines between two offsets, last first."""
    line_end = b""  # of a line that starts before the block
    while end > start:
        at = max(start, end - _BLOCK_BYTES)
        block, end = os.pread(file.fileno(), end - at, at) + line_end, at
        cut = 0 if at == start else block.find(b"\n") + 1 or len(block)
        line_end = block[:cut] if cut <= LONGEST_LINE else b"\0\n"
        if cut < len(block):
            yield at + cut, block[cut:]


def lines_backwards(block: bytes, marker: bytes) -> Iterator[bytes]:
    """Yields the whole lines of `block` that contain `marker`, last first."""
    end = block.rfind(b"\n") + 1  # what follows is still being written
    while (at := block.rfind(marker, 0, end)) >= 0:
        end = block.rfind(b"\n", 0, at) + 1
        yield block[end : block.find(b"\n", at)]


def start_of_tail(file: BinaryIO, step: int) -> int:
    """Returns the offset of a line such that all the records before it are from before `step`.

    It goes back until a whole block is, so that one damaged line cannot cut the search short.
    """
    for offset, block in blocks_backwards(file, 0, size_of(file)):
        steps = list(map(int, STEP.findall(block)))
        if len(steps) > 1 and max(steps) < step:
            return offset
    return 0


def end_of_step(file: BinaryIO, step: int) -> int:
    """Returns the offset of the first line whose step is later than `step`."""

    def next_line(offset: int) -> int:
        return offset and next(lines_from(file, offset - 1), (0, offset, b""))[1]

    def is_later(offset: int) -> bool:
        steps = (step_in(line) for _, _, line in lines_from(file, next_line(offset)))
        return next((found > step for found in steps if found is not None), True)

    return next_line(bisect.bisect_left(range(size_of(file)), True, key=is_later))
