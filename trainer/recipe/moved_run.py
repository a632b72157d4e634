"""Makes a recipe that is kept in a run's folder follow that folder when it is copied or moved."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ...data.schema import expanded
from ..errors import RunError
from ..tracking.lineage import Lineage
from ..tracking.record import metrics_path
from .yaml_text import read_recipe


def follow_the_folder(path: Path, values: dict[str, Any]) -> None:
    """Points `run_dir` at the run folder that holds the recipe, if it has an old name of that run.

    Any other `run_dir` was put there by the user, and stays.
    """
    folder, named = path.parent, values.get("run_dir")
    in_checkpoint = (folder / "manifest.json").is_file() and folder.parent.name == "checkpoints"
    if in_checkpoint:
        folder = folder.parent.parent
    if not (isinstance(named, str) and (in_checkpoint or metrics_path(folder).is_file())):
        return
    try:
        run_dir = expanded(Path(named))
    except ValueError:  # which the recipe's own check reports
        return
    if run_dir.resolve() == folder.resolve():
        return
    names = names_of_run(folder)
    if in_checkpoint or run_dir in names or (not names and path.name == "recipe.yaml"):
        values["run_dir"] = str(folder)


def names_of_run(folder: Path) -> list[Path]:
    """Returns each `run_dir` that the run in `folder` has been trained under."""
    names = Lineage.read(folder).run_dirs
    for saved in () if names else sorted(folder.glob("checkpoints/step-*/recipe.yaml")):
        with suppress(RunError, KeyError, TypeError):  # a resume reports a damaged checkpoint
            names.append(Path(read_recipe(saved)["run_dir"]))
    return list(dict.fromkeys(names))
