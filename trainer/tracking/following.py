"""Tells `heldout score --follow` when a run has begun, and when it is over."""

import os
import sys
import time
from pathlib import Path

from ...checkpointing.manifest import MANIFEST
from ..errors import RunError
from .record import metrics_path
from .status import read_status

POLL_SECONDS = 1.0
START_SECONDS = 60.0  # for a trainer that was launched at the same time to appear
RESTART_SECONDS = 20.0  # for a trainer that is not running to be started again


def require_run(run_dir: Path, *, follow: bool) -> None:
    """Raises unless `run_dir` holds a run. With `follow`, first waits for one that is starting."""
    deadline, has_said = time.monotonic() + START_SECONDS, False
    while not (metrics_path(run_dir).is_file() and (run_dir / "recipe.yaml").is_file()):
        if (run_dir / MANIFEST).exists():
            raise RunError(
                f"{run_dir} is one checkpoint; give its run's folder, or use `heldout eval`"
            )
        is_starting = read_status(run_dir).state == "alive"
        if is_starting and not follow:
            raise RunError(f"{run_dir} is still starting; add --follow to wait for it")
        if not (follow and (is_starting or time.monotonic() < deadline)):
            raise RunError(f"{run_dir}: no metrics.jsonl or recipe.yaml; is this a run_dir?")
        if not has_said and int(os.environ.get("RANK", 0)) == 0:
            print(f"Waiting for a run to begin in {run_dir}", file=sys.stderr, flush=True)
        has_said = True
        time.sleep(POLL_SECONDS)


class RunWatcher:
    def __init__(self, run_dir: Path, *, follow: bool) -> None:
        self._run_dir, self._follow = run_dir, follow
        self._down_since: float | None = None
        self._was_alive = False

    def look(self) -> tuple[bool, bool]:
        """Returns whether the run has finished, and whether to stop once its weights are scored."""
        state, now = read_status(self._run_dir).state, time.monotonic()
        self._down_since = None if state == "alive" else self._down_since or now
        self._was_alive |= state == "alive"
        # A run that had finished before the first look may be about to be made longer.
        has_waited = now - (self._down_since or now) > RESTART_SECONDS
        is_over = has_waited or (state == "finished" and self._was_alive)
        return state == "finished", is_over or not self._follow
