"""Makes an export's folder appear whole or not at all, and never in place of a user's files."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...checkpointing.atomic import naming, partial_of
from ...checkpointing.errors import broken_link
from ...checkpointing.hold import try_lock
from ...checkpointing.manifest import sync
from ..errors import RunError, describe

log = logging.getLogger(__name__)


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yields an empty, hidden folder beside `out`, which becomes `out` if the block succeeds."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise RunError(f"{out} is not an empty folder; export to a new one")
        target = Path(os.path.realpath(out))
        if not target.parent.is_dir() and (link := broken_link(out)):
            raise RunError(f"cannot export to {out}: {link}")
        if target.is_mount():  # no rename can replace one
            raise RunError(f"{out} is a mount point; export to a new folder inside it")
        with naming(out), _claimed(partial_of(target), out) as partial:
            yield partial
            for path in [*partial.rglob("*"), partial]:
                sync(path)  # a network file system may say only now that it is full
            partial.replace(target)  # this fails if files have appeared there meanwhile
    except OSError as error:
        raise RunError(f"cannot export to {out}: {describe(error)}") from error


@contextmanager
def _claimed(partial: Path, out: Path) -> Iterator[Path]:
    """Keeps a second export out of `partial`, where it would delete the first one's files."""
    partial.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        descriptor = os.open(partial, os.O_RDONLY | os.O_NOFOLLOW)
        stack.callback(os.close, descriptor)
        if not try_lock(descriptor, fcntl.LOCK_EX):
            raise RunError(f"another export is writing {out}; wait for it, or choose a new folder")
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        if leftovers := list(partial.iterdir()):
            log.warning("Clearing %s, left by an export that did not finish.", partial)
        for path in leftovers:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        yield partial
