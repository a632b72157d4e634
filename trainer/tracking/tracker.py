"""The interface that each dashboard's module implements, and the helpers that they share."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, runtime_checkable

from .mirror import MirrorSpec
from .record import Record


class OutOfOrder(Exception):
    """Raised by a tracker that cannot add a late record, to be sent all the records again."""


class Tracker(Protocol):
    """One connection to a dashboard.

    Every new connection is sent `metrics.jsonl` from the first line, so the tracker itself must
    skip the records that the dashboard already has. A record from `heldout score` is marked as
    late, and may come after those of later steps.
    """

    location: str | None
    """Where the user can find the run, such as a URL, or None if there is nothing to announce."""

    def __init__(self, spec: MirrorSpec) -> None: ...

    @staticmethod
    def check(spec: MirrorSpec) -> None:
        """Raises `RunError` for a problem that retrying cannot fix, such as a missing API key."""

    def send(self, records: Sequence[Record]) -> None:
        """Sends the dashboard whichever of `records` it does not have yet."""

    def close(self, *, failed: bool) -> None: ...


class LogPosition(NamedTuple):
    """A place between two lines of `metrics.jsonl`."""

    offset: int = 0
    digest: str = ""  # of the bytes just before, which tells whether the log is still the same
    sources: Sequence[str] = ()  # all that have had a share of the blend by then

    @classmethod
    def at(cls, file: BinaryIO, offset: int, sources: Sequence[str] = ()) -> "LogPosition":
        before = os.pread(file.fileno(), min(offset, 4096), max(offset - 4096, 0))
        return cls(offset, hashlib.sha256(before).hexdigest()[:16], sources)


@runtime_checkable
class Bookmarking(Protocol):
    """A tracker that remembers how far it got, and so is not sent the log from its first line."""

    start: LogPosition

    def reached(self, position: LogPosition) -> None:
        """Notes that it has been sent every record before `position`."""


def folder(spec: MirrorSpec) -> Path:
    return spec.run_dir.absolute() / "dashboards"


def event_files(run_dir: Path) -> list[Path]:
    """Returns the TensorBoard files that mirror the run. Any others there are the user's."""
    return sorted(run_dir.glob("tensorboard/events.out.tfevents.*.heldout"))


def run_name(spec: MirrorSpec) -> str:
    return spec.run_dir.resolve().name
