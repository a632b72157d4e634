"""Opens a run's outputs in `run_dir`: its checkpoints, its log and its per-document scores."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...checkpointing.atomic import replacing
from ...checkpointing.store import CheckpointStore
from ..errors import RunError
from ..parallel.world import World
from ..recipe.moved_run import names_of_run
from ..recipe.recipe import Recipe
from ..state import TrainState
from ..tracking.log import RunLog
from ..tracking.record import Record, read_records
from ..validation.documents import DocumentStore
from ..validation.score_folder import ScoreFolder
from .branching import inherit_history
from .job import StartingPoint
from .parts import Parts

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

    It also removes the records and scores that a crashed attempt wrote after the resumed state,
    and what `heldout score` made of that attempt's weights.
    """
    job, documents = parts.job, DocumentStore(run_dir)
    recipe, resumed = job.written, start.state if start.resume else None
    last_step, scores = resumed.step if resumed else -1, ScoreFolder(run_dir)
    with scores.changing():
        scores.discard_after(-1 if start.branches else last_step)
        if start.branches:
            inherit_history(start.run_dir, run_dir, last_step)
        scores.make_way_for({entry.name: entry.fingerprint for entry in parts.sets})
        documents.discard_after(last_step)
        parts.baseline.lineage.run_dirs = list(dict.fromkeys([*names_of_run(run_dir), run_dir]))
        parts.baseline.store(run_dir)
        with replacing(run_dir / "recipe.yaml") as file:
            file.write(recipe.to_yaml().encode())
        if not resumed and any(record["kind"] == "train" for record in read_records(run_dir)):
            log.warning("%s has records but no checkpoint, so the run starts again", run_dir)
        keep = _record_filter(resumed) if resumed else lambda record: False
        run_log = RunLog(run_dir, recipe.logging, params=recipe.resolved(), keep=keep)
    stack.push(lambda kind, error, trace: run_log.close(failed=error is not None))
    documents.add_excerpts((entry.fingerprint, entry.excerpts()) for entry in job.fixed_sets)
    return run_log


def _record_filter(state: TrainState) -> Callable[[Record], bool]:
    """Returns a filter that keeps the records that `state` covers. Call it in the log's order.

    Once a record is dropped, so are the group and steering records after it, which may rest on it.
    """
    undone = False

    def stays(record: Record) -> bool:
        nonlocal undone
        kept = state.covers(record) and not (undone and record["kind"] in ("group", "steering"))
        undone |= not kept
        return kept

    return stays
