"""Manages checkpoint folders, whose names give their status. Each change is one atomic rename.

step-00000050            committed
step-00000050.partial    being written
step-00000050.replaced   committed, and making way for a new save of the same step
step-00000050.removing   being deleted
step-00000050.damaged    failed verification; kept for the user to inspect
"""

import itertools
import logging
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from .hold import unless_held
from .manifest import sync

logger = logging.getLogger(__name__)


def step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def step_of(folder: Path) -> int:
    return int(folder.stem.removeprefix("step-"))


def committed(root: Path) -> list[Path]:
    """Returns the committed checkpoint folders, newest first.

    A `.replaced` folder counts as committed until its replacement is in place.
    """
    by_step = _by_step(root, r"\.replaced") | _by_step(root, "")
    return [by_step[step] for step in sorted(by_step, reverse=True)]


def damaged(root: Path) -> list[Path]:
    return list(_by_step(root, r"\.damaged(-\d+)?").values())


def begin(partial: Path) -> None:
    if partial.exists():
        shutil.rmtree(partial)
    partial.mkdir(parents=True)


def commit(partial: Path) -> None:
    final, replaced = partial.with_suffix(""), partial.with_suffix(".replaced")
    sync(partial)
    if final.exists():
        if replaced.exists():
            _remove(replaced)
        final.rename(replaced)
    partial.rename(final)
    sync(final.parent)
    sync(final.parent.parent)  # the first save also creates the root


def set_aside(folder: Path) -> Path:
    suffixes = itertools.chain([".damaged"], (f".damaged-{n}" for n in itertools.count(2)))
    return folder.rename(next(p for p in map(folder.with_suffix, suffixes) if not p.exists()))


def recover(root: Path) -> None:
    """Undoes or finishes whatever a killed job left half done."""
    for folder in _by_step(root, r"\.partial").values():
        logger.warning("Removing %s, left by a save that did not finish.", folder)
        shutil.rmtree(folder)
    _tidy(root)


def expired(steps: Collection[int], keep_last: int | None, protect: Collection[int]) -> list[int]:
    if keep_last is None:
        return []
    return [step for step in sorted(steps, reverse=True)[keep_last:] if step not in protect]


def retain(root: Path, keep_last: int | None, protect: Collection[int]) -> None:
    """Deletes all but the newest `keep_last` checkpoints and those of the steps in `protect`.

    One that a reader holds is left for a later call.
    """
    try:
        _tidy(root)
        folders = _by_step(root, "")
        for step in expired(folders, keep_last, protect):
            prune(folders[step])
    except OSError as error:  # the new checkpoint is safe, so training can go on
        logger.warning("Could not remove an old checkpoint from %s: %s", root, error)


def prune(folder: Path) -> None:
    """Deletes a committed checkpoint, unless a reader holds it."""
    with unless_held(folder) as is_free:
        doomed = _doom(folder) if is_free else None
    if doomed:  # only now, as NFS cannot empty a folder while one of its files is open
        _delete(doomed)


def _tidy(root: Path) -> None:
    for folder in _by_step(root, r"\.removing").values():
        _delete(folder)
    for folder in _by_step(root, r"\.replaced").values():
        if folder.with_suffix("").exists():
            _remove(folder)
        else:
            folder.rename(folder.with_suffix(""))


def _remove(folder: Path) -> None:
    _delete(_doom(folder))


def _doom(folder: Path) -> Path:
    doomed = folder.rename(folder.with_suffix(".removing"))
    sync(folder.parent)
    return doomed


def _delete(folder: Path) -> None:
    if folder.is_symlink():  # the user moved it to other storage, so remove only the link
        folder.unlink()
    else:
        shutil.rmtree(folder)


def _by_step(root: Path, suffix: str) -> dict[int, Path]:
    paths = sorted(root.iterdir()) if root.exists() else []
    return {int(m[1]): p for p in paths if (m := re.fullmatch(rf"step-(\d{{8,}}){suffix}", p.name))}
