"""`heldout export`: choose one of a run's checkpoints and write it as a Hugging Face folder."""

import json
import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from ...checkpointing.checkpoint import Checkpoint, open_checkpoint
from ...checkpointing.folders import committed, step_folder
from ..errors import RunError
from ..model.base import BaseFinder
from ..model.export import ExportOptions, export_checkpoint
from ..model.saved import SavedModel
from ..model.weights import Weights
from ..recipe.yaml_text import read_recipe
from ..setup.released import generation_of_released
from ..state import TrainState
from ..tracking.console import Console, show_warnings
from ..tracking.measure import Measure
from ..tracking.record import SET_KINDS, read_records
from ..validation.decisions import past_budget

log = logging.getLogger(__name__)


def export(
    run_dir: Path,
    out: Path,
    step: int | None,
    best: bool,
    dtype: str | None,
    trusted: bool,
    adapter: bool = False,
    base: str | None = None,
) -> None:
    with show_warnings(Console()):
        checkpoint = _choose(run_dir, step, best)
        saved = SavedModel.read(checkpoint.path)
        if base and not saved.base:
            raise RunError(f"--base: {checkpoint.path} has no adapter, so it needs no base")
        kind = getattr(torch, dtype) if dtype else None
        options = ExportOptions(kind, adapter, Weights(BaseFinder.at(base), trusted))
        generation = saved.generation or generation_of_released(checkpoint)
        export_checkpoint(checkpoint, generation, out, options)
        log.info("Exported step %d to %s", checkpoint.step, out)
        if checkpoint.step == 0 and step is None:
            reason = _why_no_step_is_better(checkpoint.path.parent.parent) if best else ""
            log.warning("This is the untrained model, as the run began with it%s", reason)


def _choose(run_dir: Path, step: int | None, best: bool) -> Checkpoint:
    if best and step is not None:
        raise RunError("--best and --step each choose a checkpoint; give one of them")
    newest = open_checkpoint(run_dir) if best else None
    if newest:
        if not (lowest := TrainState.from_json(newest.state, newest.path).best):
            raise RunError(
                f"{run_dir} has no best checkpoint; that takes checkpoint.keep_best, and a round "
                "in which every set was within its max_regression"
            )
        step = lowest.step
    if step is None:
        return open_checkpoint(run_dir)
    root = run_dir / "checkpoints"
    if (folder := step_folder(root, step)) not in (kept := committed(root)):
        names = ", ".join(path.name for path in kept) or "none"
        raise RunError(f"{root} has no checkpoint of step {step}; it has {names}")
    # Opening a checkpoint verifies every byte, so reuse the one that is already open.
    return newest if newest and newest.path == folder else open_checkpoint(folder)


def _why_no_step_is_better(run_dir: Path) -> str:
    """Returns the end of a sentence that says why step 0 is the best."""
    newest = committed(run_dir / "checkpoints")[0]
    recipe = read_recipe(newest / "recipe.yaml")
    best = TrainState.from_json(json.loads((newest / "state.json").read_bytes()), newest).best
    assert best is not None
    sets = recipe["validation"]["sets"]
    # By step: how far past its budget each set was, and a sentence that says so.
    excesses = defaultdict(list)
    for record in read_records(run_dir):
        if record["kind"] in SET_KINDS and record["step"] and record["delta"] is not None:
            name, worse = record["set"], Measure.of(record).badness(record["delta"])
            split = (o for n, o in sets.items() if name.startswith(f"{n}/") and o.get("split_by"))
            options: dict[str, Any] = sets.get(name) or next(split, {})
            budget = (options or record).get("max_regression")
            if budget is not None:
                said = f"{name} was {past_budget(record, budget)}"
                excesses[record["step"]].append((worse - budget, said))
    if excesses:
        step = min(excesses, key=lambda step: max(excesses[step]))
        excess, said = max(excesses[step])
        if excess > 0:
            is_kept = step_folder(newest.parent, step).is_dir()
            return (
                f", because no trained step met the budget. Step {step} came closest: {said}. "
                + (f"To export it, give --step {step}" if is_kept else "It was not kept")
            )
    within = " within the budget" if excesses else ""
    better = f"a better {best.name}" if best.metric else f"a lower {best.name} loss"
    return f", because no trained step{within} had {better}"
