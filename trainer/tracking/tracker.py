"""What a dashboard's module provides, and what it is given."""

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
    """One connection to a dashboard. It is sent the record from its first line."""

    location: str | None
    """Where the user finds the run, if that is worth saying."""

    def __init__(self, spec: MirrorSpec) -> None: ...

    @staticmethod
    def check(spec: MirrorSpec) -> None:
        """Raises RunError if waiting cannot help, as with a missing key."""

    def send(self, records: Sequence[Record]) -> None:
        """Passes on those of `records` that the dashboard lacks."""

    def close(self, *, failed: bool) -> None: ...


def folder(spec: MirrorSpec) -> Path:
    return spec.run_dir.absolute() / "dashboards"


def run_name(spec: MirrorSpec) -> str:
    return spec.run_dir.resolve().name


class Ledger:
    """The run's id at one destination, and the last step that each series has sent there."""

    def __init__(self, spec: MirrorSpec, *destination: object) -> None:
        self._path = folder(spec) / f"{spec.dashboard}-{_digest(destination)}.json"
        self._recipe = _digest(spec.params)
        saved = json.loads(self._path.read_bytes()) if self._path.exists() else None
        # Another recipe started from nothing is another run, though the folder is the same.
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
