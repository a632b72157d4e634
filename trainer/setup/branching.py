"""Gives a new branch what it inherits from its parent's folder, which is only read.

A branch starts as a resume from the parent's checkpoint, and saves that step as its own at once.
Until then it has no checkpoint, so a start that is killed simply begins again.
"""

import logging
from pathlib import Path

from ...checkpointing import folders
from ...checkpointing.atomic import replacing
from ...checkpointing.manifest import sync
from ..state import TrainState
from ..tracking.lineage import Lineage
from ..tracking.record import metrics_path, read_lines
from ..validation.documents import DocumentStore
from ..validation.score_folder import ScoreFolder
from .rewinding import record_filter

log = logging.getLogger(__name__)


def inherit_batch_sizes(parent: Path, run_dir: Path) -> None:
    """Copies the micro-batch sizes that the parent found, as others would round differently."""
    for path in parent.glob("memory/*.json"):
        if not (copy := run_dir / "memory" / path.name).exists():
            with replacing(copy) as file:
                file.write(path.read_bytes())


def inherit_history(parent: Path | None, run_dir: Path, state: TrainState) -> None:
    """Copies the parent's records and per-document scores up to `state`, a scorer's too."""
    if parent is None:
        log.warning("checkpoint.branch_from is in no run's folder, so the branch has no history")
    step, keep = state.step, record_filter(state)
    with replacing(metrics_path(run_dir)) as file:
        lines = read_lines(parent) if parent else ()
        file.writelines(line for line, record in lines if keep(record))
    if parent:
        DocumentStore(run_dir).copy_from(DocumentStore(parent), step)
        ScoreFolder(run_dir).copy_from(ScoreFolder(parent), step)


def inherit_best(run_dir: Path, state: TrainState) -> bool:
    """Copies the best checkpoint if it is from before the branch. Returns False if it is gone."""
    branches = Lineage.read(run_dir).branches
    if not (branches and state.best and state.best.step < branches[-1].step):
        return True
    own = folders.step_folder(run_dir / "checkpoints", state.best.step)
    if own.is_dir():
        return True
    best = folders.step_folder(branches[-1].parent / "checkpoints", state.best.step)
    if not best.is_dir():
        log.warning("%s was the best checkpoint, but is gone; keep_best starts again", best)
        return False
    partial = own.with_suffix(".partial")
    folders.copy_files(best, partial)
    for path in partial.rglob("*"):
        sync(path)
    folders.commit(partial)
    return True
