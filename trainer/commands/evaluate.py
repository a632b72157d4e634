"""`heldout eval`: score a checkpoint or a pretrained model, as a table or as JSON."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path

from ..devices.cpu import keep_freed_memory
from ..errors import RunError
from ..recipe.recipe import Recipe
from ..setup.evaluate import default_checkpoint, score_weights
from ..setup.job import UserParts


def evaluate(recipe: Recipe, checkpoint: Path | None, as_json: bool) -> None:
    keep_freed_memory()
    checkpoint = checkpoint or default_checkpoint(recipe)
    if checkpoint is None and recipe.model.from_pretrained is None:
        raise RunError(
            "there are no weights to score: give model.from_pretrained, --checkpoint, "
            "or a run_dir that has a checkpoint"
        )
    with _stdout_to_stderr() if as_json else nullcontext():
        records = score_weights(recipe, UserParts(), checkpoint, stderr=as_json)
    if as_json and int(os.environ.get("RANK", 0)) == 0:
        for record in records:
            print(json.dumps(record))


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirects stdout to stderr, at the file descriptor too, as gloo and NCCL print from C++."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)
