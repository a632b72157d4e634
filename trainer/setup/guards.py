"""Checks that a recipe is compatible with the checkpoint that it resumes, fine-tunes or scores."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...checkpointing.checkpoint import Checkpoint
from ...data.schema import Section
from ..errors import RunError
from ..recipe.recipe import Recipe
from ..recipe.yaml_text import read_recipe
from ..saving.saver import read_run
from ..training.schedule import learning_rate
from .job import Job
from .released import identity_of

_NEW_RUN = "To start from its weights, use a new run_dir with checkpoint.finetune_from"

log = logging.getLogger(__name__)


def differences(before: Any, now: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields (dotted key, old value, new value) wherever two nested mappings differ."""
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        for name in {**before, **now}:
            yield from differences(before.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif before != now:
        yield key, before, now


def _described(changes: list[tuple[str, Any, Any]]) -> str:
    return ", ".join(f"{key} (was {before}, now {now})" for key, before, now in changes)


def check_same_weights(checkpoint: Checkpoint, job: Job) -> None:
    """Raises if the checkpoint's weights are for another model or tokenizer.

    This is the check for fine-tuning and scoring, which may change everything else, even RoPE.
    """
    free = ["model.rope", *job.model_spec.changes]
    if job.model_spec.extends_vocabulary:
        free += ["model.vocab_size", "data.tokenizer"]
    changes = [
        change
        for change in differences(read_run(checkpoint)["identity"], job.identity())
        if change[0].startswith(("model", "data.tokenizer"))
        and not change[0].startswith(tuple(free))
    ]
    if changes:
        raise RunError(
            f"the weights in {checkpoint.path} are for another model: {_described(changes)}. "
            "Leave out `model` and `data.tokenizer` to use the checkpoint's own"
        )


def check_same_run(checkpoint: Checkpoint, identity: Mapping[str, Any]) -> None:
    """Raises if a run with this `identity` could not have taken the checkpoint's steps."""
    if past := _changed_identity(checkpoint, identity):
        raise RunError(
            f"{checkpoint.path} cannot be continued, because this would change its past: "
            f"{_described(past)}. Restore what changed. {_NEW_RUN}"
        )


def check_score_overrides(recipe: Recipe, stored: Recipe) -> None:
    """Raises if `heldout score` has nothing to do, or would mislead, with this recipe."""
    config, trained = recipe.validation, stored.data.train or {}
    if not (config.has_work or recipe.held_out()):
        raise RunError("the run has no set to score; add one, as in validation.sets.NAME=FILE")
    if config.baseline_from not in (None, stored.validation.baseline_from):
        raise RunError(
            "validation.baseline_from: a run has one baseline, which only training can change; "
            "`heldout compare` pairs it with any other model"
        )
    for name, source in (recipe.data.train or {}).items():
        if source.holdout and not (name in trained and trained[name].holdout == source.holdout):
            raise RunError(
                f"{recipe.training_key(name)}.holdout: the run did not hold these documents out, "
                "so it may have trained on them"
            )
    if (precision := recipe.training.precision) != stored.training.precision:
        log.warning(
            "training.precision is %s, and the run's is %s, so its scores may round differently",
            *(precision, stored.training.precision),
        )


def check_same_scoring(checkpoint: Checkpoint, job: Job) -> None:
    """Raises if the job's scores of the checkpoint would not be comparable with its run's."""
    if changes := _changed_identity(checkpoint, job.identity()):
        raise RunError(
            "scores that go into a run must be made as its own are, but this changes "
            f"{_described(changes)}. `heldout eval` scores with other settings"
        )


def _changed_identity(
    checkpoint: Checkpoint, identity: Mapping[str, Any]
) -> list[tuple[str, Any, Any]]:
    stored = identity_of(checkpoint)
    return list(differences({key: stored.get(key) for key in identity}, identity))


def _with_later_keys(stored: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Gives a stored recipe the default of each key that its release did not have yet."""
    for name, section in recipe:
        if isinstance(section, Section) and name in stored:
            defaults = {key: field.default for key, field in type(section).model_fields.items()}
            plain = {
                k: value for k, value in defaults.items() if isinstance(value, str | int | float)
            }
            stored[name] = plain | stored[name]
    return stored


def check_resume(checkpoint: Checkpoint, job: Job, *, branches: bool) -> None:
    """Raises if the batch, optimizer or length does not fit the run, and logs other changes."""
    run, step = read_run(checkpoint), checkpoint.step
    now, plan = job.written.resolved(), job.train_plan
    before = _with_later_keys(read_recipe(checkpoint.path / "recipe.yaml"), job.written)
    # A mapping that an earlier release did not have is no change while it is empty.
    changes = {
        key: (old, new) for key, old, new in differences(before, now) if (old, new) != (None, {})
    }
    was, parent = before["checkpoint"].get("branch_from"), job.written.checkpoint.branch_from
    if parent and not branches and not (was and Path(was).resolve() == parent.resolve()):
        raise RunError(
            f"checkpoint.branch_from: {job.written.run_dir} already holds a run that did not "
            f"branch from {parent}; give the branch a new run_dir, or remove branch_from to resume"
        )
    if plan and "optimizer.name" in changes:
        began, wanted = changes["optimizer.name"]
        raise RunError(
            f"optimizer.name: {checkpoint.path} holds {began}'s state, which {wanted} cannot "
            f"continue from; set optimizer.name: {began}. {_NEW_RUN}"
        )
    batch = run["global_batch_size"]
    if plan and plan.global_batch_size != batch and "training.global_batch_size" not in changes:
        raise RunError(
            f"the run's global batch is {batch}, but the recipe now makes it "
            f"{plan.global_batch_size}; set training.global_batch_size: {batch}"
        )
    total, schedule = job.recipe.training.train_iters, job.recipe.optimizer.schedule
    length = job.written.training.length_key
    if plan and total is not None and total < step:
        ends = f"is {total}" if length == "train_iters" else f"ends at step {total}"
        raise RunError(f"training.{length} {ends}, but the run is already at step {step}")
    for key, (old, new) in changes.items():
        is_inherited = key == "model.from_pretrained" and new is None
        if not (is_inherited or (branches and key in ("run_dir", "checkpoint.branch_from"))):
            log.info("Changed since the checkpoint: %s, from %s to %s", key, old, new)
        if new and key in ("model.from_pretrained", "checkpoint.finetune_from"):
            log.warning("A resume keeps its own weights; to start from %s use a new run_dir", new)
    total_before = run.get("train_iters", before["training"]["train_iters"])
    if plan and total and total > step and "optimizer.schedule" in changes:
        optimizer = job.recipe.optimizer
        rate = learning_rate(optimizer, step + 1, total)
        if step >= optimizer.warmup_iters and rate < optimizer.lr:
            log.warning(
                "The %s decay begins before this step, so step %d has a rate of %.3g, not %g. To "
                "decay from here, use schedule: wsd with decay_iters: %d",
                *(schedule, step + 1, rate, optimizer.lr, total - step),
            )
    elif plan and total != total_before and schedule != "constant":
        log.warning(
            "%s sets the %s schedule's length, so the learning-rate curve changes from step %d on",
            *(length, schedule, step + 1),
        )
