"""Loads the recipe that a run was saved with, adapted so that any machine can score the run."""

import json
from collections.abc import Sequence
from contextlib import suppress
from os.path import isfile
from pathlib import Path
from typing import Any

from ...checkpointing.folders import committed
from ..errors import RunError
from .moved_run import follow_the_folder
from .recipe import Recipe, checked
from .yaml_text import read_recipe


def split_arguments(arguments: Sequence[str]) -> tuple[Path | None, list[str]]:
    """Splits `[RECIPE] [KEY=VALUE]...` into the recipe, if there is one, and the overrides."""
    # Unlike `Path.is_file`, this does not raise for an override that is too long to be a name.
    if arguments and ("=" not in arguments[0] or isfile(arguments[0])):  # noqa: PTH113
        return Path(arguments[0]), list(arguments[1:])
    return None, list(arguments)


def recipe_of_run(checkpoint: Path | None, overrides: list[str]) -> Recipe:
    """Returns the recipe for `heldout eval` when the command is given no RECIPE.

    If `checkpoint` or a `run_dir=` override names a run, the overrides apply on top of that run's
    saved recipe. The run may come from a stranger, so the saved options that would run code are
    turned off. If no run is named, the overrides alone make the recipe.
    """
    named = [Path(o.partition("=")[2]) for o in overrides if o.startswith("run_dir=")]
    if not (folder := checkpoint or next(reversed(named), None)):
        if not overrides:
            raise RunError("give a RECIPE, --checkpoint, or model.from_pretrained=... with sets")
        return Recipe.load(None, overrides)
    folder = folder.expanduser()
    if not (folder / "recipe.yaml").is_file():
        if checkpoint:
            raise RunError(
                f"--checkpoint: {checkpoint} is not a run's folder or one of its checkpoints; "
                "for a Hugging Face folder use model.from_pretrained"
            )
        return Recipe.load(None, overrides)
    safe = ["model.trust_remote_code=false", "training.backoff_policy=null"]
    values = read_recipe(folder / "recipe.yaml")
    follow_the_folder(folder / "recipe.yaml", values)
    values["validation"] = without_trust(values.get("validation"))
    return checked(Recipe, values, [*safe, *_layout_free_overrides(folder), *overrides])


def without_trust(values: Any) -> Any:
    """Returns part of a stored recipe without any `trust_remote_code`, however deep."""
    if isinstance(values, dict):
        return {k: without_trust(v) for k, v in values.items() if k != "trust_remote_code"}
    return list(map(without_trust, values)) if isinstance(values, list) else values


def stored_recipe(run_dir: Path) -> Recipe:
    """Returns the recipe of a run's latest start, as it is. Only read it: it may name code."""
    return Recipe.load(run_dir / "recipe.yaml")


def recipe_to_score(run_dir: Path, overrides: list[str]) -> Recipe:
    """Returns the recipe for `heldout score`."""
    if any(override.partition("=")[0].strip() == "run_dir" for override in overrides):
        raise RunError(f"run_dir: the scores go into the run that is scored, {run_dir}; remove it")
    return recipe_of_run(run_dir, overrides)


def _layout_free_overrides(folder: Path) -> list[str]:
    """Returns overrides that drop the run's parallel layout and per-device batch sizes.

    The global batch size is kept, because it decides how many samples `eval_iters` scores.
    """
    overrides = [
        "parallelism={}",
        "training.gradient_accumulation_steps=null",
        "training.per_device_batch_size=null",
        "validation.eval_per_device_batch_size=null",
    ]
    for checkpoint in (folder, *committed(folder / "checkpoints")):
        with suppress(OSError, ValueError):  # pruned meanwhile, or damaged, as opening it will say
            size = json.loads((checkpoint / "run.json").read_bytes())["global_batch_size"]
            return [*overrides, f"training.global_batch_size={json.dumps(size)}"]
    return overrides
