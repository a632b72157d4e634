"""The recipe that a run was saved with, as the base for scoring it on any machine."""

import json
from contextlib import suppress
from pathlib import Path

from ..errors import RunError
from .recipe import Recipe


def recipe_of_run(checkpoint: Path | None, overrides: list[str]) -> Recipe:
    """With no RECIPE, the named run's own is the base. It may be a stranger's, so runs no code."""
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
    return Recipe.load(folder / "recipe.yaml", [*safe, *_on_any_layout(folder), *overrides])


def _on_any_layout(folder: Path) -> list[str]:
    """Overrides that drop the run's layout but keep its global batch, which sizes the windows."""
    overrides = [
        "parallelism={}",
        "training.gradient_accumulation_steps=null",
        "training.per_device_batch_size=null",
        "validation.eval_per_device_batch_size=null",
    ]
    if saved := sorted([*folder.glob("run.json"), *folder.glob("checkpoints/step-*/run.json")]):
        with suppress(ValueError):  # opening the checkpoint reports the damage
            size = json.loads(saved[-1].read_bytes())["global_batch_size"]
            overrides.append(f"training.global_batch_size={json.dumps(size)}")
    return overrides
