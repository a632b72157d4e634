"""Sends records to the console and to the run's log, and keeps the latest scores for the caller."""

import logging
from collections.abc import Sequence

from ..state import TrainState
from .console import Console
from .log import RunLog
from .record import RESULT_KINDS, ROUND_KINDS, Record
from .status_writer import StatusWriter

log = logging.getLogger(__name__)


class Journal:
    """The one way out for a job's records: to the log, the status file and the console."""

    def __init__(
        self, console: Console, run_log: RunLog | None, status: StatusWriter | None = None
    ) -> None:
        """`run_log` is None except on rank 0 of a job that records to a `run_dir`."""
        self._console, self._run_log, self._status = console, run_log, status
        self.results: list[Record] = []  # the latest record of each set, group and sample prompt

    @property
    def last_loss(self) -> tuple[int, str] | None:
        return self._run_log.last_loss if self._run_log else None

    def write(self, records: Sequence[Record]) -> None:
        if records and self._run_log:
            self._run_log.write(records)
            if self._status:
                self._status.logged(records)
        self._show(records)

    def show_recorded(self, records: Sequence[Record], state: TrainState) -> None:
        """Shows the scores already recorded at the resumed step, which will not be scored again.

        A set whose contents have changed since then is left out, with a warning.
        """
        scored = [r for r in records if r["step"] == state.step and r["kind"] in RESULT_KINDS]
        now = state.set_fingerprints
        stale = [
            r
            for r in scored
            if r["kind"] in ROUND_KINDS and r.get("fingerprint") != now.get(r["set"])
        ]
        if changed := [record["set"] for record in stale if record["set"] in now]:
            log.warning(
                "step %d was scored on other contents of %s; `heldout eval` scores the new ones",
                *(state.step, ", ".join(changed)),
            )
        self._show([r for r in scored if r["kind"] != "test" and r not in stale])
        self._show([r for r in scored if r["kind"] == "test"])

    def _show(self, records: Sequence[Record]) -> None:
        if scores := [record for record in records if record["kind"] in RESULT_KINDS]:
            # Without a log, the console is the only place where the subtasks can be seen.
            self._console.round(scores, abridge=self._run_log is not None)
            self.results = list({(r["kind"], r["set"]): r for r in self.results + scores}.values())
        for record in records:
            if record["kind"] == "train":
                self._console.train(record)
            elif record["kind"] == "blend":
                shares = ", ".join(f"{n} {share:.1%}" for n, share in record["weights"].items())
                log.info("The blend after step %d: %s", record["step"], shares)
            elif record["kind"] == "steering":
                level = logging.WARNING if record["out_of_reach"] else logging.INFO
                log.log(level, "Steering: %s", record["reason"])

    def has_failed(self) -> bool:
        """Returns whether a write to the log has failed. `make_durable` raises the failure."""
        return self._run_log is not None and self._run_log.failure is not None

    def make_durable(self) -> None:
        if self._run_log:
            self._run_log.make_durable()
