"""`heldout export`: choose one of a run's checkpoints and write it as a Hugging Face folder."""

import logging
from pathlib import Path

import torch

from ...checkpointing.checkpoint import Checkpoint, open_checkpoint
from ...checkpointing.folders import committed, step_folder
from ..errors import RunError
from ..model.export import export_checkpoint
from ..state import TrainState
from ..tracking.console import Console, show_warnings

log = logging.getLogger(__name__)


def export(
    run_dir: Path, out: Path, step: int | None, best: bool, dtype: str | None, trusted: bool
) -> None:
    with show_warnings(Console()):
        checkpoint = _choose(run_dir, step, best)
        export_checkpoint(checkpoint, out, getattr(torch, dtype) if dtype else None, trusted)
        log.info("Exported step %d to %s", checkpoint.step, out)


def _choose(run_dir: Path, step: int | None, best: bool) -> Checkpoint:
    if best and step is not None:
        raise RunError("--best and --step each choose a checkpoint; give one of them")
    newest = open_checkpoint(run_dir) if best else None
    if newest:
        if not (lowest := TrainState.from_json(newest.state).best):
            raise RunError(f"{run_dir} has no best checkpoint; that takes checkpoint.keep_best")
        step = lowest.step
    if step is None:
        return open_checkpoint(run_dir)
    root = run_dir / "checkpoints"
    if (folder := step_folder(root, step)) not in (kept := committed(root)):
        names = ", ".join(path.name for path in kept) or "none"
        raise RunError(f"{root} has no checkpoint of step {step}; it has {names}")
    # Opening a checkpoint verifies every byte, so reuse the one that is already open.
    return newest if newest and newest.path == folder else open_checkpoint(folder)
