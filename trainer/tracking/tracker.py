"""The interface that each dashboard's module implements, and the helpers that they share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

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


def folder(spec: MirrorSpec) -> Path:
    return spec.run_dir.absolute() / "dashboards"


def run_name(spec: MirrorSpec) -> str:
    return spec.run_dir.resolve().name
