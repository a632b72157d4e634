"""The process that kills one rank and its children once their torchrun has gone.

It is a process, because a thread could not act in a rank that is stopped or that holds the GIL.
`launcher.py` runs this file by its path, so it imports only the standard library.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 0.2
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP}  # as in stopping.py


def read_proc(pid: int, name: str) -> bytes:
    """Returns one of a process's files in /proc, or nothing if it cannot be read."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def _status(pid: int) -> list[bytes]:
    return read_proc(pid, "stat").rpartition(b")")[2].split()  # the fields after the program's name


def parent_of(pid: int) -> int:
    """Returns 0 if the process has gone or cannot be read, or its parent is outside a container."""
    return int(fields[1]) if (fields := _status(pid)) else 0


def _has_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return _status(pid)[:1] == [b"Z"]


def watch(rank: int, worker: int, torchrun: int) -> None:
    """Takes process ids. `worker` is torchrun's child: the rank, or a script that runs it."""
    grace = float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))  # as torchrun gives
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    stops = _STOP_SIGNALS - {signal.SIGHUP} if is_nohup else _STOP_SIGNALS
    orphaned, spared_until = False, 0.0
    while os.getppid() == rank:
        # A worker gets a new parent only when torchrun dies. A worker that has exited may have
        # left this process in the background on purpose, unless the job was told to stop.
        orphaned |= parent_of(worker) not in (0, torchrun)
        orphaned |= spared_until > 0 and _has_gone(torchrun)
        # This process is in the rank's group with its signals blocked, so it sees whether the
        # job was told to save. torchrun may not outlive such a signal, but the save must.
        if signal.sigtimedwait(stops, _POLL_SECONDS):
            spared_until = time.monotonic() + grace
        if orphaned and time.monotonic() >= spared_until:
            break
    if not orphaned:
        return
    was_running, groups = os.getppid() == rank, {worker, os.getpgrp()}
    os.setpgid(0, 0)  # so as to speak after the kill, which a full pipe then cannot delay
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    if was_running and os.environ["LOCAL_RANK"] == "0":
        with suppress(OSError):
            os.write(2, b"error: torchrun has gone, so its ranks were ended; run it again\n")


if __name__ == "__main__":
    watch(*map(int, sys.argv[1:]))
