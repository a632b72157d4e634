"""Opens a run's outputs in `run_dir`: its checkpoints, its log and its per-document scores."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...checkpointing.checkpoint import Checkpoint
from ...checkpointing.store import CheckpointStore
from ..errors import RunError
from ..parallel.world import World
from ..recipe.moved_run import names_of_run
from ..recipe.recipe import Recipe
from ..saving.saver import read_run
from ..tracking.latest import last_loss
from ..tracking.log import RunLog
from ..tracking.record import metrics_path
from ..tracking.set_aside import FOLDER
from ..validation.documents import DocumentStore
from ..validation.score_folder import ScoreFolder
from .branching import inherit_history
from .job import StartingPoint
from .parts import Parts
from .rewinding import rewind

log = logging.getLogger(__name__)


@contextmanager
def checkpoint_store(recipe: Recipe, run_dir: Path, world: World) -> Iterator[CheckpointStore]:
    config, defaults = recipe.checkpoint, world.device.defaults
    store = CheckpointStore(
        run_dir / "checkpoints",
        world.new_host_group(),  # a separate group, because a background save uses it
        keep_last=config.keep_last,
        background=defaults.async_save if config.async_save == "auto" else config.async_save,
        device=world.device,
    )
    try:
        yield store
    except BaseException as error:
        # Wait for a background save, which must not outlive the lock on run_dir. After any other
        # kind of error, a rank that the save needs may be gone, so waiting could hang.
        if world.size == 1 or isinstance(error, RunError):
            store.settle()
        raise


def open_log(run_dir: Path, parts: Parts, start: StartingPoint, stack: ExitStack) -> RunLog:
    """Writes the recipe, lineage, baseline and excerpts, and opens the log. Only rank 0 calls this.

    First it sets aside whatever the folder holds that did not lead to the job's starting point.
    """
    job, recipe, scores = parts.job, parts.job.written, ScoreFolder(run_dir)
    parts.baseline.lineage.run_dirs = list(dict.fromkeys([*names_of_run(run_dir), run_dir]))
    if start.weights and start.resume and not start.branches:
        _check_whose_log(run_dir, start.weights)
    with scores.changing():
        rewind(run_dir, start, recipe.to_yaml().encode())
        if start.branches:
            inherit_history(start.run_dir, run_dir, start.state)
        scores.make_way_for({entry.name: entry.fingerprint for entry in parts.sets})
        parts.baseline.store(run_dir)
        run_log = RunLog(run_dir, recipe.logging, params=recipe.resolved())
    stack.push(lambda kind, error, trace: run_log.close(failed=error is not None))
    excerpts = ((entry.fingerprint, entry.excerpts()) for entry in job.fixed_sets)
    DocumentStore(run_dir).add_excerpts(excerpts)
    return run_log


def _check_whose_log(run_dir: Path, checkpoint: Checkpoint) -> None:
    """Checkpoints that were moved away may be put back beside the log of a later start."""
    if not (saved := read_run(checkpoint).get("last_loss")):
        return
    (step, loss), path = saved, metrics_path(run_dir)
    logged = last_loss(run_dir, up_to=step)
    if not logged or logged[0] != step:
        log.warning(
            "%s lacks step %d, which %s was saved after, so it will have a gap. If the run's own "
            "log is in %s, stop and put it back",
            *(path, step, checkpoint.path, run_dir / FOLDER),
        )
    elif logged[1] != loss:
        raise RunError(
            f"{path} is another run's: at step {step} its loss is {logged[1]}, but "
            f"{checkpoint.path} was saved after one of {loss}. Put back the run's own files, which "
            f"may be in {run_dir / FOLDER}, or move this log and documents/ away to go on without"
        )
