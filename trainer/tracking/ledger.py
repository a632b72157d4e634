"""Remembers which run on a dashboard belongs to a run's folder, and what has been sent there."""

import hashlib
import json
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...checkpointing.atomic import naming, replacing
from ..errors import RunError
from .keys import series
from .late import is_late
from .mirror import MirrorSpec
from .record import Record
from .tracker import folder


class Ledger:
    """A file that lets a resumed run continue the same run on a dashboard, without duplicates.

    It holds the run's id at one destination, such as a W&B project, and the last step that was sent
    there for each series. A scorer's records come in any order, so it lists all their steps. It
    also notes the folder that it was written in, because `cp -r` copies the ledger too, and the
    copy must not write into the original's run.
    """

    def __init__(self, spec: MirrorSpec, *destination: object) -> None:
        self._path = folder(spec) / f"{spec.dashboard}-{_digest(destination)}.json"
        self._recipe = _digest(spec.params)
        saved = _read(self._path) if self._path.exists() else None
        if (
            saved is None
            or _is_copy(self._path, saved)
            # A different recipe that starts from scratch is a new run, even in the same folder.
            or (spec.from_scratch and saved["recipe"] != self._recipe)
        ):
            saved = {"run_id": uuid.uuid4().hex, "last_steps": {}}
        self.run_id: str = saved["run_id"]
        self.last_steps: dict[str, int] = saved["last_steps"]
        self.late_steps: dict[str, list[int]] = saved.get("late_steps", {})
        self.save()

    def take_unsent(self, records: Sequence[Record]) -> Iterator[Record]:
        for record in records:
            name, step = series(record), record["step"]
            if step in self.late_steps.get(name, ()):
                continue
            if is_late(record):
                yield record
                self.late_steps.setdefault(name, []).append(step)
            elif step > self.last_steps.get(name, -1):
                yield record
                self.last_steps[name] = step

    def save(self) -> None:
        state = {"run_id": self.run_id, "recipe": self._recipe, "last_steps": self.last_steps}
        with replacing(self._path) as file:  # which makes the folder
            state |= {"late_steps": self.late_steps, "home": _identity(self._path.parent)}
            file.write(json.dumps(state).encode())


def _read(path: Path) -> dict[str, Any]:
    try:
        with naming(path):
            saved = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError):
        saved = {}
    if not {"run_id", "recipe", "last_steps"} <= saved.keys():
        raise RunError(
            f"{path} cannot be read; restore it, or delete it to begin a new run on the dashboard"
        )
    return saved


def _identity(directory: Path) -> dict[str, Any]:
    status = directory.stat()
    return {"path": str(directory.resolve()), "device": status.st_dev, "inode": status.st_ino}


def _is_copy(path: Path, saved: dict[str, Any]) -> bool:
    """Says whether the ledger at `path` was copied there, rather than written or moved there."""
    then, now = saved.get("home"), _identity(path.parent)
    if then is None or then["path"] == now["path"]:  # an older ledger does not note its home
        return False
    original = Path(then["path"]) / path.name
    if _run_id(original) == saved["run_id"]:
        return not original.samefile(path)  # a link or a second mount is still the same folder
    # The original has gone, or has moved too. Within a file system, only a move keeps the inode.
    return bool(then["device"] == now["device"] and then["inode"] != now["inode"])


def _run_id(path: Path) -> str | None:
    try:
        return str(json.loads(path.read_bytes())["run_id"])
    except (OSError, ValueError, KeyError):
        return None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
