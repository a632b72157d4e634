"""Scores a checkpoint or a model outside any run, for `heldout eval` and `Trainer.evaluate`."""

import logging
from contextlib import ExitStack
from pathlib import Path

from ...checkpointing.checkpoint import Checkpoint, open_checkpoint
from ...checkpointing.folders import committed
from ..errors import RunError
from ..recipe.recipe import Recipe
from ..recipe.yaml_text import read_recipe
from ..state import TrainState
from ..tracking.journal import Journal
from ..tracking.record import Record
from .job import StartingPoint, UserParts
from .parts import build_parts, build_validator
from .session import connect

log = logging.getLogger(__name__)


def score_weights(
    recipe: Recipe, user: UserParts, path: Path | None, *, stderr: bool = False
) -> list[Record]:
    """Scores the checkpoint at `path`, or else the model's initial weights. No run is changed."""
    config = recipe.validation
    if not (config.has_work or recipe.held_out() or user.validation_loaders is not None):
        raise RunError("validation.sets: name at least one set to score")
    with ExitStack() as stack:
        session = connect(recipe, stack, stderr=stderr)
        weights = open_checkpoint(path, session.world.host) if path else None
        state = _at_the_step_of(weights) if weights else TrainState()
        # The checkpoint that the recipe would start from is scored as the new run's step 0 is.
        is_new_run = path == recipe.checkpoint.finetune_from
        run_dir = weights.run_dir if weights else None
        start = StartingPoint(state, weights, is_new_run=is_new_run, run_dir=run_dir)
        parts = build_parts(recipe, user, session, start, training=False, run_dir=None)
        source = weights.path if weights else recipe.model.from_pretrained
        log.info("Scoring %s", source or "the model's first weights")
        validator = build_validator(parts, run_dir=None)
        journal = Journal(session.console, run_log=None)
        journal.write(validator.round(state, validator.sets))
        journal.write(validator.test(state))
    return journal.results


def default_checkpoint(recipe: Recipe) -> Path | None:
    """Returns the path to score when the user names no checkpoint.

    That is `run_dir` if it has a checkpoint, or else the one that it would start from. None means
    that the model is scored with its initial or pretrained weights.
    """
    run_dir, named = recipe.run_dir, recipe.model.from_pretrained
    if not (run_dir and committed(run_dir / "checkpoints")):
        return recipe.checkpoint.branch_from or recipe.checkpoint.finetune_from
    saved = run_dir / "recipe.yaml"
    model = read_recipe(saved).get("model") if named and saved.is_file() else None
    if model and model.get("from_pretrained") != named:
        raise RunError(
            f"{run_dir} has a checkpoint, but did not start from {named}. To score that model, "
            f"set run_dir=null; to score the run, give {run_dir} as the checkpoint"
        )
    return run_dir


def _at_the_step_of(checkpoint: Checkpoint) -> TrainState:
    """Returns a state with the checkpoint's step, for the records, but no validation counters.

    Without the counters, every set is scored from its first row.
    """
    saved = TrainState.from_json(checkpoint.state, checkpoint.path)
    return TrainState(step=saved.step, consumed_train_samples=saved.consumed_train_samples)
