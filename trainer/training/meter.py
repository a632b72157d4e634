"""Measures training throughput, and the fraction of time spent on validation, data and saving."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger(__name__)


class Meter:
    def __init__(self, flops_per_token: float, job_flops: float) -> None:
        self._seconds_per_token_at_peak = flops_per_token / job_flops
        self._spent = dict.fromkeys(("validation", "data", "saving"), 0.0)
        self._started = self._last_reading = time.perf_counter()
        self._targets = self._tokens = 0

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        self._spent[activity] += seconds
        if activity != "data":  # tokens/s leaves out validation and saving, but not data waits
            self._last_reading += seconds

    def count(self, targets: int, tokens: int) -> None:
        self._targets += targets
        self._tokens += tokens

    def take_counts(self) -> tuple[int, int]:
        """Returns this rank's counts of targets and tokens since the last call, and resets them."""
        counts, self._targets, self._tokens = (self._targets, self._tokens), 0, 0
        return counts

    def reading(self, targets: int, tokens: int) -> dict[str, Any]:
        """Returns the throughput since the last reading, given the counts summed over all ranks."""
        now = time.perf_counter()
        seconds, self._last_reading = now - self._last_reading, now
        return {
            "tokens_per_second": targets / seconds,
            "mfu": tokens * self._seconds_per_token_at_peak / seconds,
            "time_share": self._shares(now),
        }

    def log_shares(self) -> None:
        """Logs the fraction of time spent on each activity, at the end of the run.

        Unlike the last training record, this includes the last validation round and the last save.
        """
        shares = self._shares(time.perf_counter())
        log.info("Time spent on %s", ", ".join(f"{name} {s:.1%}" for name, s in shares.items()))

    def _shares(self, now: float) -> dict[str, float]:
        return {name: seconds / (now - self._started) for name, seconds in self._spent.items()}
