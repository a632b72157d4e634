"""`heldout sync`: send each dashboard the records of a run that it lacks."""

from pathlib import Path

from ...checkpointing.lock import lock_run
from ..errors import RunError
from ..recipe.recipe import Recipe
from ..tracking import log
from ..tracking.status import SYNCING


def sync(run_dir: Path, overrides: list[str]) -> None:
    if ignored := [o for o in overrides if not o.startswith("logging")]:
        raise RunError(f"{ignored[0]}: sync takes only logging overrides")
    recipe = Recipe.load(run_dir / "recipe.yaml", overrides)
    with lock_run(run_dir, SYNCING):
        log.sync(run_dir, recipe.logging, recipe.resolved())
    print(f"Up to date: {', '.join(recipe.logging.dashboards) or 'the recipe has no dashboard'}")
