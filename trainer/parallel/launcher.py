"""Ties a rank's life to that of the torchrun that started it.

torchrun gives each worker a session of its own, so nothing ends the workers if it is killed. They
would go on holding the devices and the run's lock.
"""

import os
import signal
import sys
from functools import cache

from . import watchdog
from .watchdog import parent_of, read_proc


@cache
def end_with_torchrun() -> bool:
    """Has this process and its children killed once its torchrun has gone. Linux only.

    A process that torchrun did not start is left alone, whatever becomes of its parent. Returns
    False if it is an orphan already: torchrun has gone, or a worker detached it with `setsid`.
    """
    worker = os.getsid(0)
    parent = parent_of(worker)
    if not (parent and "LOCAL_RANK" in os.environ and _is_in_job(worker)) or _is_in_job(parent):
        return True
    if _adopts_orphans(parent):
        return False
    os.posix_spawn(
        sys.executable,
        [sys.executable, "-I", "-S", watchdog.__file__, *map(str, (os.getpid(), worker, parent))],
        os.environ,
        setsigmask=signal.valid_signals(),
    )
    return True


def _is_in_job(pid: int) -> bool:
    """Returns whether a process began with the variables that torchrun gives its workers."""
    return b"TORCHELASTIC_RUN_ID=" in read_proc(pid, "environ")


def _adopts_orphans(pid: int) -> bool:
    command = read_proc(pid, "cmdline")
    may_be_torchrun = b"python" in command or b"torchrun" in command  # a container's process 1
    return (pid == 1 or read_proc(pid, "comm") == b"systemd\n") and not may_be_torchrun
