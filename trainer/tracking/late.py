"""Mixes the records of `heldout score` into the trainer's, on their way to a dashboard.

They are called late, because the trainer may have logged later steps by the time they are made.
"""

from collections import deque
from collections.abc import Iterable
from pathlib import Path

from .record import Record, metrics_path
from .scores import Key, key_of, read_scores, scores_folder

_MARK = {"writer": "score"}  # a word, so that no dashboard plots it


def is_late(record: Record) -> bool:
    return _MARK.items() <= record.items()


class LateRecords:
    """Gives each of the scorer's records once, and in order of step among those that it knows."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir, self._path = run_dir, metrics_path(scores_folder(run_dir))
        self._version: tuple[int, int] | None = None
        self._waiting: deque[Record] = deque()
        self._trainers: set[Key] = set()
        self._given: set[tuple[Key, str | None]] = set()

    def look(self) -> None:
        """Takes up what the scorer has added. Call it before reading more of the trainer's log."""
        if self._path.exists():
            status = self._path.stat()
            if self._version != (version := (status.st_size, status.st_mtime_ns)):
                self._version, self._waiting = version, deque(read_scores(self._run_dir))

    def among(self, trainers: Iterable[Record]) -> list[Record]:
        """Returns the trainer's next records, each after the late ones of earlier steps."""
        merged = []
        for record in trainers:
            merged += [*self._before(record["step"]), record]
            if "set" in record:
                self._trainers.add(key_of(record))
        return merged

    def rest(self) -> list[Record]:
        return self._before(float("inf"))

    def _before(self, step: float) -> list[Record]:
        taken = []
        while self._waiting and self._waiting[0]["step"] < step:
            record = self._waiting.popleft()
            identity = key_of(record), record.get("fingerprint")
            if key_of(record) not in self._trainers and identity not in self._given:
                self._given.add(identity)
                taken.append(record | _MARK)
        return taken
