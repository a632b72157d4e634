"""Keeps a run's `status.json` up to date while its trainer works, and records how it ended."""

import logging
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from ...checkpointing.lock import lock_holder
from ..errors import USER_ERRORS, LoneRankError, describe
from ..state import TrainState
from .latest import latest_scores
from .record import SET_KINDS, Record
from .status_file import RunState, RunStatus, failure_of_another_rank, failure_path, status_path
from .status_inferred import stopped_status

HEARTBEAT_SECONDS = 10.0
_LONGEST_REASON = 2000
_PEER_DIED = ("Connection closed by peer", "Connection reset by peer")  # in gloo's errors

log = logging.getLogger(__name__)


class StatusWriter:
    """Every rank enters this, once rank 0 holds the run's lock. Only rank 0 writes the status.

    A thread writes the heartbeat, so that a long step, round or save is not taken for a death.
    """

    def __init__(self, run_dir: Path, rank: int) -> None:
        self._run_dir, self._rank = run_dir, rank
        self._status = self._before = RunStatus()
        self._state: TrainState | None = None
        self._changing, self._writing = threading.Lock(), threading.Lock()
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="status", daemon=True)
        self._warned = False

    def __enter__(self) -> Self:
        if self._rank == 0:
            with suppress(OSError):  # all ranks meet it together, as they look for a checkpoint
                self._before = stopped_status(self._run_dir)
            self._status = self._before.changed("alive", "starting")
            self._status.job = lock_holder(self._run_dir) or ""
            self._status.host = socket.gethostname()
            with suppress(OSError):
                failure_path(self._run_dir).unlink()
            self._write()
            self._heart.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None or self._ended.is_set():
            return
        reason = _describe(error)
        all_know = isinstance(error, USER_ERRORS) and not isinstance(error, LoneRankError)
        follows_another = any(sign in reason for sign in _PEER_DIED)
        if self._rank:
            if not (all_know or follows_another):
                self._leave_for_first_rank(reason)
        elif self._before.state == "finished" and self._state is None:
            self._put_back()
        elif follows_another:
            theirs = failure_of_another_rank(self._run_dir)
            self.end("failed", theirs or f"another rank was killed or failed: {reason}")
        else:
            self.end("failed", reason)

    def begin(
        self,
        state: TrainState,
        train_iters: int | None,
        scored: Sequence[str],
        deferred: Sequence[str],
        budgets: Mapping[str, float | None],
    ) -> None:
        """Call once the log is open. `scored` names the sets and groups that the trainer scores."""
        if self._rank:
            return
        latest = latest_scores(self._run_dir, scored)
        steps = {record["set"]: record["step"] for record in latest if record["kind"] != "test"}
        with self._changing:
            self._state, status = state, self._status
            status.reason, status.train_iters = None, train_iters
            status.scored_at = {name: steps.get(name) for name in scored}
            status.budgets = {name: most for name, most in budgets.items() if most is not None}
            status.deferred = list(deferred)
        self._write()

    def logged(self, records: Sequence[Record]) -> None:
        with self._changing:
            for record in records:
                if record["kind"] in (*SET_KINDS, "group") and self._status.scored_at:
                    self._status.scored_at[record["set"]] = record["step"]

    def end(self, state: RunState, reason: str | None) -> None:
        self._ended.set()
        if self._rank == 0:
            self._heart.join()  # so that no heartbeat is written after this
            self._status = self._status.changed(state, reason)
            self._write()

    def _put_back(self) -> None:
        """Leaves a finished run as it was, after an attempt that failed before changing it."""
        self._ended.set()
        self._heart.join()
        with suppress(OSError):
            if self._before.heartbeat is None:  # it was inferred, as the run had no such file
                status_path(self._run_dir).unlink()
            else:
                self._before.write(self._run_dir)

    def _beat(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            self._write()

    def _write(self) -> None:
        with self._writing:
            with self._changing:  # released before the disk is touched, which training never awaits
                status = self._status.model_copy(deep=True)
                status.step = self._state.step if self._state else status.step
            status.heartbeat = time.time()
            try:
                status.write(self._run_dir)
            except OSError as error:  # no reason to stop training, or to hide another error
                if not self._warned:
                    log.warning(
                        "Cannot write status.json, so it may be out of date: %s", describe(error)
                    )
                self._warned = True

    def _leave_for_first_rank(self, reason: str) -> None:
        # Mode "x" keeps the first failure, which is the likeliest cause of the others.
        with suppress(OSError), failure_path(self._run_dir).open("x", encoding="utf-8") as file:
            file.write(f"rank {self._rank}: {reason}")


def _describe(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted by Ctrl-C before it could save"
    is_expected = isinstance(error, (*USER_ERRORS, OSError))
    text = describe(error) if is_expected else f"{type(error).__name__}: {error}"
    # A file's name may hold bytes that are not UTF-8, which JSON cannot.
    return text.removesuffix(": ")[:_LONGEST_REASON].encode(errors="backslashreplace").decode()
