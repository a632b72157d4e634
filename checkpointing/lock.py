"""File locks that let only one job at a time use a run_dir, and only one scorer add to it."""

import errno
import fcntl
import logging
import os
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from .errors import CheckpointError, describe_os_error

logger = logging.getLogger(__name__)

# The lock files that this process holds. A POSIX record lock does not keep out its own process, and
# is released when that process closes any descriptor of the file.
_held_here: dict[Path, int] = {}  # each with its descriptor


def lock_run(run_dir: Path, purpose: str = "") -> AbstractContextManager[None]:
    """Creates `run_dir` and locks it until the block or the process ends. Call on rank 0 only.

    A holder that does not train gives its `purpose`, which `lock_holder` passes on.
    """
    return _lock(
        run_dir,
        purpose,
        lambda holder: (
            f"run_dir: {run_dir} is in use by {holder}; stop that job or choose another run_dir"
        ),
    )


def lock_scoring(folder: Path) -> AbstractContextManager[None]:
    """Like `lock_run`, for a run's `scores` folder. The trainer may hold the run meanwhile."""
    return _lock(
        folder,
        "",
        lambda holder: (
            f"{folder.parent} is already being scored by {holder}; "
            "wait for that `heldout score` to end, or stop it"
        ),
    )


def lock_holder(folder: Path) -> str | None:
    """Describes who has locked `folder`, or returns None if nobody has. It never takes the lock.

    Raises `OSError` if the file system cannot tell.
    """
    path = _lock_file(folder)
    if (descriptor := _held_here.get(path)) is not None:
        return _read_holder(descriptor)
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        return _read_holder(descriptor) if _is_locked(descriptor) else None
    finally:
        os.close(descriptor)


@contextmanager
def _lock(folder: Path, purpose: str, refusal: Callable[[str], str]) -> Iterator[None]:
    path = _lock_file(folder)
    if path in _held_here:
        raise CheckpointError(refusal(f"this process ({os.getpid()})"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise CheckpointError(f"run_dir: cannot write to {describe_os_error(error)}") from error
    try:
        _held_here[path] = descriptor
        if not _acquire(descriptor, folder):
            raise CheckpointError(refusal(_read_holder(descriptor) or "another job"))
        since = datetime.now().astimezone().isoformat(" ", "seconds")
        holder = f"process {os.getpid()} on {socket.gethostname()} since {since}"
        _write_holder(descriptor, f"{holder}, for {purpose}" if purpose else holder)
        try:
            yield
        finally:
            _write_holder(descriptor, "")
    finally:
        del _held_here[path]
        os.close(descriptor)  # the file stays: unlinking it would let two jobs lock two files


def _lock_file(folder: Path) -> Path:
    return Path(os.path.realpath(folder), ".lock")  # `resolve` raises RuntimeError at a loop


def _acquire(descriptor: int, folder: Path) -> bool:
    """Returns False if another process has the lock."""
    try:
        # Unlike flock, this is not inherited by forked workers, which can outlive a killed job.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        # Some cluster file systems are mounted without locks.
        logger.warning("Cannot lock %s (%s): start no second job on it.", folder, error.strerror)
    return True


def _is_locked(descriptor: int) -> bool:
    # C's `struct flock`, all zeros but for its type, which means the whole file. The type comes
    # first on Linux, and after two offsets and a process id on macOS and the BSDs.
    query, type_at = bytearray(32), 0 if sys.platform == "linux" else 20
    struct.pack_into("h", query, type_at, fcntl.F_RDLCK)
    answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, bytes(query))
    return bool(struct.unpack_from("h", answer, type_at)[0] != fcntl.F_UNLCK)


def _read_holder(descriptor: int) -> str:
    with suppress(OSError):  # the name only improves a message
        return os.pread(descriptor, 1024, 0).decode(errors="replace")
    return ""


def _write_holder(descriptor: int, holder: str) -> None:
    """Writes who holds the lock into the lock file, for a second job's error message."""
    with suppress(OSError):  # a full disk must not block the resume that clears a partial save
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, holder.encode(), 0)
