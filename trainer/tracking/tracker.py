"""The interface that each dashboard's module implements, and the helpers that they share."""

import hashlib
import json
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from ...checkpointing.atomic import replacing
from .keys import series
from .mirror import MirrorSpec
from .record import Record


class Tracker(Protocol):
    """One connection to a dashboard.

    Every new connection is sent `metrics.jsonl` from the first line, so the tracker itself must
    skip the records that the dashboard already has.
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


class Ledger:
    """A file that lets a resumed run continue the same run on a dashboard, without duplicates.

    It holds the run's id at one destination, such as a W&B project, and the last step that was sent
    there for each series.
    """

    def __init__(self, spec: MirrorSpec, *destination: object) -> None:
        self._path = folder(spec) / f"{spec.dashboard}-{_digest(destination)}.json"
        self._recipe = _digest(spec.params)
        saved = json.loads(self._path.read_bytes()) if self._path.exists() else None
        # A different recipe that starts from scratch is a new run, even in the same folder.
        if saved is None or (spec.from_scratch and saved["recipe"] != self._recipe):
            saved = {"run_id": uuid.uuid4().hex, "last_steps": {}}
        self.run_id: str = saved["run_id"]
        self.last_steps: dict[str, int] = saved["last_steps"]
        self.save()

    def take_unsent(self, records: Sequence[Record]) -> Iterator[Record]:
        for record in records:
            name = series(record)
            if record["step"] > self.last_steps.get(name, -1):
                yield record
                self.last_steps[name] = record["step"]

    def save(self) -> None:
        state = {"run_id": self.run_id, "recipe": self._recipe, "last_steps": self.last_steps}
        with replacing(self._path) as file:
            file.write(json.dumps(state).encode())


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
