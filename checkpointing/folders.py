"""Manages checkpoint folders, whose names give their status. Each change is one atomic rename.

step-00000050            committed
step-00000050.partial    being written
step-00000050.replaced   committed, and making way for a new save of the same step
step-00000050.removing   being deleted
step-00000050.damaged    failed verification; kept for the user to inspect
step-00000050.rescued    what was added to the checkpoint or changed in it before it was deleted
"""

import logging
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from .atomic import naming
from .errors import describe_os_error
from .hold import unless_held
from .manifest import Damage, Manifest, read_manifest, sync
from .rescue import not_as_saved, unused

logger = logging.getLogger(__name__)

_NAME = r"step-([0-9]{8,})"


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
    if os.path.lexists(partial):
        _delete(partial)
    partial.mkdir(parents=True)


def copy_files(source: Path, target: Path) -> None:
    """Copies a folder's content, but not its permissions, which may be read-only.

    Unlike `shutil.copytree`, this raises the first OSError as it is.
    """
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_dir():
            copy_files(path, target / path.name)
        else:
            with naming(target / path.name):
                shutil.copyfile(path, target / path.name)


def commit(partial: Path) -> None:
    final, replaced = partial.with_suffix(""), partial.with_suffix(".replaced")
    sync(partial)
    if os.path.lexists(final):
        if os.path.lexists(replaced):
            _remove(replaced)
        final.rename(replaced)
    partial.rename(final)
    sync(final.parent)
    sync(final.parent.parent)  # the first save also creates the root


def set_aside(folder: Path) -> Path:
    return folder.rename(unused(folder.with_suffix(".damaged")))


def check_name(folder: Path, manifest: Manifest | Damage) -> Manifest | Damage:
    """A checkpoint that was copied to another step's name would be taken for that step."""
    named = folder.parent.name == "checkpoints" and re.fullmatch(
        _NAME + r"(\.replaced)?", folder.name
    )
    if named and isinstance(manifest, Manifest) and manifest.step != int(named[1]):
        return Damage(f"its manifest.json is that of step {manifest.step}")
    return manifest


def recover(root: Path) -> None:
    """Undoes or finishes whatever a killed job left half done."""
    for folder in _by_step(root, r"\.partial").values():
        logger.warning("Removing %s, left by a save that did not finish.", folder)
        _delete(folder)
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
        logger.warning("Could not remove an old checkpoint: %s", describe_os_error(error))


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
        if os.path.lexists(folder.with_suffix("")):
            _remove(folder)
        else:
            folder.rename(folder.with_suffix(""))


def _remove(folder: Path) -> None:
    if doomed := _doom(folder):
        _delete(doomed)


def _doom(folder: Path) -> Path | None:
    """Marks a checkpoint for deletion, once nothing is in it that the save did not write.

    Returns None if it was set aside instead, because no manifest says what the save wrote.
    """
    if folder.is_symlink():
        logger.warning("Removing the link %s; its files stay in %s.", folder, folder.readlink())
    elif isinstance(manifest := check_name(folder, read_manifest(folder)), Damage):
        kept = set_aside(folder).name
        logger.warning("%s is damaged: %s. It is kept as %s.", folder, manifest.reason, kept)
        return None
    elif theirs := not_as_saved(folder, manifest):
        _rescue(folder, theirs)
    doomed = folder.rename(folder.with_suffix(".removing"))
    sync(folder.parent)
    return doomed


def _rescue(folder: Path, paths: list[Path]) -> None:
    home = unused(folder.with_suffix(".rescued"))
    names = [path.relative_to(folder) for path in paths]
    listed = ", ".join(map(str, names[:5])) + (", ..." if names[5:] else "")
    logger.warning(
        "Removing %s. What was added or changed since it was saved (%s) moves to %s.",
        folder.with_suffix(""),
        listed,
        home,
    )
    for name in names:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(home / name)


def _delete(folder: Path) -> None:
    if folder.is_symlink():  # the user moved it to other storage, so remove only the link
        folder.unlink()
        return
    try:
        shutil.rmtree(folder)
    except OSError as error:  # which names a file without its folder
        raise OSError(error.errno, error.strerror, str(folder)) from error


def _by_step(root: Path, suffix: str) -> dict[int, Path]:
    # A link to storage that is not mounted must raise, or the run would seem to be a new one.
    paths = sorted(root.iterdir()) if root.is_symlink() or root.exists() else []
    return {int(m[1]): p for p in paths if (m := re.fullmatch(_NAME + suffix, p.name))}
