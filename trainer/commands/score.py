"""`heldout score`: score a run's kept weights on the sets that they lack, into the run."""

from collections.abc import Callable
from pathlib import Path

from ..devices.cpu import keep_freed_memory
from ..recipe.recipe import Recipe
from ..setup.job import UserParts
from ..setup.score import score_run
from .json_output import record_printer


def score(run_dir: Path, load_recipe: Callable[[], Recipe], follow: bool, as_json: bool) -> None:
    keep_freed_memory()
    with record_printer(as_json) as print_records:
        score_run(run_dir, load_recipe, UserParts(), print_records, follow=follow, stderr=as_json)
