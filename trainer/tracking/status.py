"""Tells whether a run is alive, paused, finished or failed, from its folder alone.

A trainer records how it ended in `status.json`, but a killed one leaves that file saying "alive".
On the trainer's host the run's lock settles it, since the system frees the lock of a dead process.
Other hosts may not see that lock, so they go by the age of the file's heartbeat.
"""

import socket
import time
from datetime import timedelta
from pathlib import Path

from ...checkpointing.lock import lock_holder
from .status_file import RunStatus, failure_of_another_rank
from .status_inferred import KILLED, infer_status

SYNCING = "heldout sync"  # the purpose that it gives for taking the run's lock
SILENT_SECONDS = 120.0  # many heartbeats, to allow for caches of shared folders and unequal clocks


def read_status(run_dir: Path) -> RunStatus:
    """Returns where the run stands. It changes nothing and takes no lock, so it may be polled."""
    if not run_dir.is_dir():
        return RunStatus()
    recorded = RunStatus.read(run_dir)
    try:
        trainer, locks_work = _trainer(run_dir), True
    except OSError:
        trainer, locks_work = None, False
    # A trainer may have started or ended meanwhile. One that has just written was not killed.
    if (newer := RunStatus.read(run_dir)) and newer != recorded:
        return newer
    if recorded is None:
        return infer_status(run_dir, trainer, locks_work)
    if trainer and recorded.job and trainer != recorded.job:
        return recorded.changed("alive", "starting")
    if recorded.state != "alive":
        return recorded

    silence = timedelta(seconds=round(time.time() - (recorded.heartbeat or 0)))
    silent = silence.total_seconds() > SILENT_SECONDS
    if not locks_work or recorded.host != socket.gethostname():
        lost = f"no heartbeat from {recorded.host} for {silence}; {KILLED}"
        return _failed(run_dir, recorded, lost) if silent else recorded
    if trainer is None:
        return _failed(run_dir, recorded, KILLED)
    if silent:
        return recorded.changed("alive", f"no heartbeat for {silence}; it may be suspended")
    return recorded


def _trainer(run_dir: Path) -> str | None:
    """Describes the trainer that holds the run's lock, if one does."""
    holder = lock_holder(run_dir)
    return None if holder is None or holder.endswith(SYNCING) else holder


def _failed(run_dir: Path, recorded: RunStatus, reason: str) -> RunStatus:
    # After one rank fails, a launcher may kill rank 0 before it can record anything.
    return recorded.changed("failed", failure_of_another_rank(run_dir) or reason)
