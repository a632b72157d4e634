"""`heldout eval`: score a checkpoint or a pretrained model, as a table or as JSON."""

from pathlib import Path

from ..devices.cpu import keep_freed_memory
from ..errors import RunError
from ..recipe.recipe import Recipe
from ..setup.evaluate import default_checkpoint, score_weights
from ..setup.job import UserParts
from .json_output import record_printer


def evaluate(recipe: Recipe, checkpoint: Path | None, as_json: bool) -> None:
    keep_freed_memory()
    checkpoint = checkpoint or default_checkpoint(recipe)
    if checkpoint is None and recipe.model.from_pretrained is None:
        raise RunError(
            "there are no weights to score: give model.from_pretrained, --checkpoint, "
            "or a run_dir that has a checkpoint"
        )
    with record_printer(as_json) as print_records:
        print_records(score_weights(recipe, UserParts(), checkpoint, stderr=as_json))
