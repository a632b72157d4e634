"""Takes a run's folder back to a job's starting point, and sets aside all that came after it.

A crash leaves a little work that was never saved, and that the job will do again. A user who moves
or deletes checkpoints leaves results that may never come back. `.last-save` tells the two apart.
"""

from collections.abc import Callable
from pathlib import Path

from ...checkpointing.atomic import naming, replacing
from ..state import TrainState
from ..tracking.lineage import lineage_path
from ..tracking.record import Record, metrics_path
from ..tracking.set_aside import SetAside
from ..tracking.tail import LogTrim
from ..tracking.tracker import event_files
from ..validation.documents import DocumentStore
from ..validation.score_folder import ScoreFolder
from .job import StartingPoint

_LAST_SAVE, _RECIPE, _REPORT = ".last-save", "recipe.yaml", "report.html"
_NO_STEP = -1


def note_save(run_dir: Path, step: int) -> None:
    """Records the step of the latest save, by which `rewind` tells a crash from a deletion.

    Call before each save. The note is outside `checkpoints/`, so that it outlasts a move.
    """
    with replacing(run_dir / _LAST_SAVE) as file:
        file.write(b"%d" % step)


def rewind(run_dir: Path, start: StartingPoint, recipe: bytes) -> None:
    """Leaves only the results that `start` covers, and stores `recipe` as the run's."""
    own = start.weights if start.resume and not start.branches else None
    step = start.state.step if own else _NO_STEP
    last_save, stored = _read(run_dir / _LAST_SAVE), _read(run_dir / _RECIPE)
    interrupted = last_save == b"%d" % step and stored == recipe
    if not interrupted:  # or, after a kill, what is left might pass for a crash's
        (run_dir / _LAST_SAVE).unlink(missing_ok=True)
    replaced = f"{run_dir / _RECIPE} is replaced by this job's recipe, so the earlier one is"
    if own:
        reason = f"The run goes back to step {step}, so the results that came after it are"
        aside = SetAside(run_dir, reason, interrupted=interrupted)
        trim = LogTrim(run_dir, step, record_filter(start.state))  # which refuses a damaged log
        if trim and not interrupted:
            for name in (_RECIPE, _REPORT):
                aside.copy(run_dir / name)
        elif stored not in (recipe, _read(own.path / _RECIPE)):
            SetAside(run_dir, replaced).copy(run_dir / _RECIPE)
        _go_back(run_dir, step, trim, aside)
        _store_recipe(run_dir, recipe)
    else:
        reason = f"{run_dir} has no checkpoint, so the run starts again. The files in its way are"
        files = _results(run_dir)
        aside = SetAside(run_dir, reason if files else replaced, interrupted=interrupted)
        if files or stored != recipe:
            aside.copy(run_dir / _RECIPE)
        # The command may name this file, so it must exist, and lead here, at every moment.
        _store_recipe(run_dir, recipe)
        aside.move(files)
    note_save(run_dir, step)


def _go_back(run_dir: Path, step: int, trim: LogTrim, aside: SetAside) -> None:
    documents = DocumentStore(run_dir)
    ScoreFolder(run_dir).discard_after(step, aside)
    for path in documents.rounds(step, step) if trim.redoes_step else ():
        aside.copy(path)
    aside.move(documents.rounds(step + 1))
    trim.apply(aside)


def _results(run_dir: Path) -> list[Path]:
    """Returns the files that a new run would overwrite, or take for its own."""
    paths = [
        *ScoreFolder(run_dir).files(),
        *DocumentStore(run_dir).files(),
        *event_files(run_dir),
        *(run_dir / _REPORT, lineage_path(run_dir), metrics_path(run_dir)),
    ]
    return [path for path in paths if path.is_file()]


def record_filter(state: TrainState) -> Callable[[Record], bool]:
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


def _store_recipe(run_dir: Path, recipe: bytes) -> None:
    with replacing(run_dir / _RECIPE) as file:
        file.write(recipe)


def _read(path: Path) -> bytes | None:
    with naming(path):
        return path.read_bytes() if path.is_file() else None
