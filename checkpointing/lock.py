"""A file lock that lets only one job at a time use a run_dir."""

import errno
import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from .errors import CheckpointError

logger = logging.getLogger(__name__)

# The lock files that this process holds. A POSIX record lock does not keep out its own process, and
# is released when that process closes any descriptor of the file.
_held_here: set[Path] = set()


@contextmanager
def lock_run(run_dir: Path) -> Iterator[None]:
    """Creates `run_dir` and locks it until the block or the process ends. Call on rank 0 only."""
    path = run_dir.resolve() / ".lock"
    if path in _held_here:
        raise _in_use(run_dir, f"this process ({os.getpid()})")
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise CheckpointError(
            f"run_dir: cannot write to {run_dir} ({error.strerror}); choose a writable folder"
        ) from error
    try:
        _held_here.add(path)
        _acquire(descriptor, run_dir)
        since = datetime.now().astimezone().isoformat(" ", "seconds")
        _write_holder(descriptor, f"process {os.getpid()} on {socket.gethostname()} since {since}")
        try:
            yield
        finally:
            _write_holder(descriptor, "")
    finally:
        _held_here.discard(path)
        os.close(descriptor)  # the file stays: unlinking it would let two jobs lock two files


def _acquire(descriptor: int, run_dir: Path) -> None:
    try:
        # Unlike flock, this is not inherited by forked workers, which can outlive a killed job.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            holder = os.pread(descriptor, 1024, 0).decode(errors="replace")
            raise _in_use(run_dir, holder or "another job") from None
        # Some cluster file systems are mounted without locks.
        logger.warning("Cannot lock %s (%s): start no second job on it.", run_dir, error.strerror)


def _write_holder(descriptor: int, holder: str) -> None:
    """Writes who holds the lock into the lock file, for a second job's error message."""
    with suppress(OSError):  # a full disk must not block the resume that clears a partial save
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, holder.encode(), 0)


def _in_use(run_dir: Path, holder: str) -> CheckpointError:
    return CheckpointError(
        f"run_dir: {run_dir} is in use by {holder}; stop that job or choose another run_dir"
    )
