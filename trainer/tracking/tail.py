"""Reads and trims the end of a run's log, at a cost that does not grow with what comes before."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ...checkpointing.atomic import naming, replacing
from .log_search import size_of, start_of_tail, step_in
from .record import Record, damaged_line, lines_from, metrics_path, parse_record, records_from
from .set_aside import SetAside

Span = tuple[int, int]  # the offsets of a first byte, and of the one after the last


def records_at(run_dir: Path, step: int) -> list[Record]:
    """Returns the records of one of the log's last steps."""
    path = metrics_path(run_dir)
    with naming(path), path.open("rb") as file:
        found = records_from(file, start_of_tail(file, step))
        return [record for _, record in found if record["step"] == step]


class LogTrim:
    """Works out what a resume from `step` removes from the log. Only `apply` changes the file.

    Later records go, and so do those up to `step` that `keep` rejects. It is asked in the log's
    order. A line that is no record goes too if it lies beyond the checkpoint, and otherwise raises.
    """

    def __init__(self, run_dir: Path, step: int, keep: Callable[[Record], bool]) -> None:
        self._path = metrics_path(run_dir)
        self._dropped: list[Span] = []
        self.redoes_step = False  # whether a score of `step` itself goes
        if self._path.exists():
            with naming(self._path), self._path.open("rb") as file:
                self._sort_out(file, step, keep)

    def __bool__(self) -> bool:
        return bool(self._dropped)

    def _sort_out(self, file: BinaryIO, step: int, keep: Callable[[Record], bool]) -> None:
        is_beyond, damage = False, None
        for start, end, line in lines_from(file, start_of_tail(file, step)):
            if not line.strip():
                if not is_beyond:
                    continue
            elif not (is_beyond and (step_in(line) or 0) > step):  # which needs no parsing
                try:
                    record = parse_record(line)
                except ValueError as error:
                    # A kill leaves part of a line, and a power cut may leave zeros.
                    damage = damage or (start, error)
                    if line.endswith(b"\n") and not (is_beyond or b"\0" in line):
                        raise damaged_line(file, start, error) from None
                else:
                    is_beyond |= record["step"] > step
                    if keep(record):
                        if damage:
                            raise damaged_line(file, *damage)
                        continue
                    self.redoes_step |= record["step"] == step and "set" in record
            if self._dropped and self._dropped[-1][1] == start:
                start = self._dropped.pop()[0]
            self._dropped.append((start, end))

    def apply(self, aside: SetAside) -> None:
        if not self._dropped:
            return
        in_place = _may_change_in_place(self._path)
        with naming(self._path), self._path.open("r+b" if in_place else "rb") as file:
            aside.keep(self._path, _contents(file, self._dropped))
            cut, size = self._dropped[0][0], size_of(file)
            if in_place and self._dropped == [(cut, size)]:
                file.truncate(cut)
                os.fsync(file.fileno())
                return
            edges = [0, *(edge for span in self._dropped for edge in span), size]
            kept = list(zip(edges[::2], edges[1::2], strict=True))
            with replacing(self._path) as copy:
                copy.writelines(_contents(file, kept))


def _may_change_in_place(path: Path) -> bool:
    """A link of either kind, as `cp -al` or `cp -as` makes, is another run's log too."""
    return not path.is_symlink() and path.stat().st_nlink == 1 and os.access(path, os.W_OK)


def make_own(path: Path) -> None:
    """Replaces a log that is linked or read-only with a copy, which may be changed in place."""
    if path.exists() and not _may_change_in_place(path):
        with path.open("rb") as shared, replacing(path) as own:
            shutil.copyfileobj(shared, own)


def open_to_append(path: Path) -> BinaryIO:
    """Opens a log without a buffer, so that a failed write is not tried again on closing it."""
    with naming(path):
        make_own(path)
        file = path.open("a+b", buffering=0)
        if (size := size_of(file)) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.write(b"\n")  # an editor may have left it out
        return file


def _contents(file: BinaryIO, spans: Sequence[Span]) -> Iterator[bytes]:
    for start, end in spans:
        for offset in range(start, end, 1 << 20):
            yield os.pread(file.fileno(), min(1 << 20, end - offset), offset)
