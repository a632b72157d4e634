"""Holds a run's checkpoints while a scorer works through them, beside a trainer that prunes."""

import json
import logging
from pathlib import Path

from ...checkpointing import folders
from ...checkpointing.checkpoint import STATE
from ...checkpointing.hold import Hold
from ...checkpointing.manifest import MANIFEST
from ..errors import USER_ERRORS
from ..recipe.yaml_text import read_recipe
from ..state import TrainState

# Each hold takes a file descriptor. Older checkpoints than these are kept for good, as a rule.
_MOST_HELD = 64

log = logging.getLogger(__name__)


class KeptCheckpoints:
    """Keeps the trainer from pruning checkpoints until they are scored.

    Only rank 0 uses it.
    """

    def __init__(self, run_dir: Path) -> None:
        self._root = run_dir / "checkpoints"
        self._holds: dict[int, Hold] = {}
        self._at_first = self.saves()

    def saves(self) -> dict[Path, int]:
        """Returns when each checkpoint was written, to tell whether any has been since."""
        return {path: _written(path) for path in folders.committed(self._root)}

    def hold(self) -> dict[int, Path]:
        """Holds the checkpoints that there are now, and returns them by step, oldest first."""
        found = {folders.step_of(path): path for path in folders.committed(self._root)}
        self._holds = {step: Hold(found[step]) for step in list(found)[:_MOST_HELD]}
        return dict(sorted(found.items()))

    def release(self, *steps: int) -> None:
        for step in steps:
            self._holds.pop(step, None)

    def release_and_prune(self) -> None:
        """Releases them all, and prunes those that the trainer's latest save had to leave."""
        self._holds = {}
        saves = self.saves()
        if saves.items() <= self._at_first.items():
            return
        try:
            newest, found = next(iter(saves)), {folders.step_of(path): path for path in saves}
            keep_last = read_recipe(newest / "recipe.yaml")["checkpoint"]["keep_last"]
            state = TrainState.from_json(json.loads((newest / STATE).read_bytes()), newest)
            for step in folders.expired(found, keep_last, state.protected_steps):
                folders.prune(found[step])
        except (*USER_ERRORS, OSError, ValueError) as error:
            log.debug("Left old checkpoints to the trainer: %s", error)


def _written(checkpoint: Path) -> int:
    try:
        return (checkpoint / MANIFEST).stat().st_mtime_ns
    except OSError:
        return 0
