"""Defines `status.json`, in which a trainer says whether it is running, or how it ended."""

import codecs
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field

from ...checkpointing.atomic import naming, replacing

RunState = Literal["alive", "paused", "finished", "failed"]
Count = Annotated[int, Field(strict=True, ge=0, lt=2**63)]


class RunStatus(BaseModel):
    state: RunState | None = None  # None where no run has begun
    reason: str | None = None
    step: Count | None = None
    train_iters: Annotated[int, Field(strict=True, ge=0, lt=10**30)] | None = None

    job: str = ""  # the holder of the run's lock, in the lock file's words
    host: str = ""
    # When the trainer last wrote this, in seconds since 1970.
    heartbeat: Annotated[float, Field(ge=0, lt=1e12)] | None = None

    # The step of each set's latest record, so that a reader need not search the whole log for it.
    scored_at: dict[str, Count | None] | None = None
    budgets: dict[str, float] = {}
    deferred: list[str] = []

    @classmethod
    def read(cls, run_dir: Path) -> Self | None:
        """Returns what the trainer last wrote, or None if the file is missing or damaged."""
        try:
            with naming(status_path(run_dir)):
                text = status_path(run_dir).read_bytes()
            status = cls.model_validate_json(text.removeprefix(codecs.BOM_UTF8))
            return status if status.state else None
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None

    def write(self, run_dir: Path) -> None:
        with replacing(status_path(run_dir)) as file:
            file.write(self.model_dump_json().encode())

    def changed(self, state: RunState, reason: str | None) -> Self:
        return self.model_copy(update={"state": state, "reason": reason})


def status_path(run_dir: Path) -> Path:
    return run_dir / "status.json"


def failure_path(run_dir: Path) -> Path:
    """Returns where a rank other than 0 leaves an error that only it knows of."""
    return run_dir / ".failure"


def failure_of_another_rank(run_dir: Path) -> str | None:
    try:
        return failure_path(run_dir).read_text(encoding="utf-8", errors="replace") or None
    except OSError:
        return None
