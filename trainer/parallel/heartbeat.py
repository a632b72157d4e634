"""Lets ranks wait for work that may far outlast a collective's timeout, such as tokenising.

A thread on each rank keeps telling the others whether its rank is still busy. So no collective
waits for long, and a rank that dies is still noticed within the timeout.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from ..errors import RunError

LONGEST_BEAT_SECONDS = 15.0
QUIET_SECONDS = 120.0  # between two log lines that say a rank is still busy
# A rank that keeps others waiting this long while its working thread uses no CPU time, as on a dead
# mount, is stuck rather than slow.
STUCK_SECONDS = 600.0

log = logging.getLogger(__name__)


@contextmanager
def heartbeat(group: dist.ProcessGroup, timeout: timedelta, activity: str) -> Iterator[None]:
    """Runs the `with` block, then waits until it has ended on every rank, however long that takes.

    Every rank must enter this, and the block must not use `group`. Raises if a rank dies or is
    stuck.
    """
    thread = _Heart(group, timeout.total_seconds(), activity)
    thread.start()
    try:
        yield
    finally:
        thread.done.set()
    thread.join()  # skipped after an error, because this rank must exit to free the others
    if thread.problem:
        raise RunError(thread.problem)


class _Heart(threading.Thread):
    def __init__(self, group: dist.ProcessGroup, timeout: float, activity: str) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self._group, self._timeout, self._activity = group, timeout, activity
        self._worker_clock = time.pthread_getcpuclockid(threading.get_ident())
        self.done = threading.Event()
        self.problem: str | None = None

    def run(self) -> None:
        started = moved = said = time.monotonic()
        worked, patience = 0.0, max(STUCK_SECONDS, self._timeout)
        while True:
            busy = not self.done.wait(min(LONGEST_BEAT_SECONDS, self._timeout / 4))
            now = time.monotonic()
            if busy and (cpu_time := time.clock_gettime(self._worker_clock)) != worked:
                worked, moved = cpu_time, now
            states = torch.tensor([busy, busy and now - moved > patience, not busy])
            ranks = torch.where(states, self._group.rank(), -1)
            try:
                dist.all_reduce(ranks, dist.ReduceOp.MAX, group=self._group)
            except RuntimeError as error:
                self.problem = f"another rank died or is stuck while {self._activity}: {error}"
                return
            slow, stuck, waiting = ranks.tolist()
            if waiting < 0:  # no rank is held up yet, and all may be waiting for subprocesses
                moved = now
            if stuck >= 0:
                self.problem = f"rank {stuck} has been stuck for {patience:g} s {self._activity}"
            if stuck >= 0 or slow < 0:
                return
            if now - said > QUIET_SECONDS:
                said, minutes = now, (now - started) / 60
                log.info("Rank %d is still %s, after %.0f minutes", slow, self._activity, minutes)
