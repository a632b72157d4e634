"""Keeps a checkpoint from being pruned while another process reads it.

A reader takes a shared lock on the checkpoint's manifest, and pruning needs an exclusive one. That
writes nothing, so it works on a read-only run, and the kernel frees the lock of a reader that dies.
Neither side ever waits. On a file system without locks, every attempt succeeds.
"""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .manifest import MANIFEST


class Hold:
    """Holds the checkpoint in `folder` until it is released or dropped, or its block ends."""

    def __init__(self, folder: Path) -> None:
        self._descriptor = descriptor = _open(folder, os.O_RDONLY)
        if descriptor is None:  # a missing manifest is damage, which verification reports
            self.too_late = not os.path.lexists(folder)
            return
        weakref.finalize(self, os.close, descriptor)
        self.too_late = not (try_lock(descriptor, fcntl.LOCK_SH) and _is_in(folder, descriptor))
        """Whether the checkpoint had been pruned already, or was being pruned."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.release()

    def release(self) -> None:
        if self._descriptor is not None:
            try_lock(self._descriptor, fcntl.LOCK_UN)


@contextmanager
def unless_held(folder: Path) -> Iterator[bool]:
    """Yields whether no reader holds `folder`. If none does, none can until the block ends."""
    descriptor = _open(folder, os.O_RDWR)  # NFS gives an exclusive lock only to a writer
    if descriptor is None:
        descriptor = _open(folder, os.O_RDONLY)
    try:
        yield descriptor is None or try_lock(descriptor, fcntl.LOCK_EX)
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _open(folder: Path, flags: int) -> int | None:
    with suppress(OSError):
        return os.open(folder / MANIFEST, flags | os.O_NONBLOCK)
    return None


def try_lock(descriptor: int, operation: int) -> bool:
    """Returns False only if another's lock is in the way."""
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _is_in(folder: Path, descriptor: int) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), (folder / MANIFEST).stat())
    return False
