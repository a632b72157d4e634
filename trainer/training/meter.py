"""Where a run's time and memory go."""

import logging
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# Dense bf16 FLOP/s from NVIDIA's data sheets. The first match wins.
_PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}

log = logging.getLogger(__name__)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int, repeats: int) -> float:
    """The FLOP/s of the fastest of some square matmuls."""
    matrix, seconds = torch.ones(size, size, dtype=dtype, device=device), []
    for _ in range(repeats):
        synchronize(device)
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        synchronize(device)
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What MFU is a share of: the data sheet's figure if we know it, or else a matmul's rate."""
    if device.type == "cpu":
        # Some shorter than a time slice, as other processes, such as dashboards, may be starting.
        return max(matmul_rate(device, dtype, size, repeats=12) for size in (256, 512))
    name = torch.cuda.get_device_name(device)
    known = [peak for model, peak in _PEAKS.items() if model in name and dtype == torch.bfloat16]
    return known[0] if known else matmul_rate(device, dtype, size=4096, repeats=5)


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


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
        if activity != "data":  # tokens/s is of training, which includes waiting for data
            self._last_reading += seconds

    def count(self, targets: int, tokens: int) -> None:
        self._targets += targets
        self._tokens += tokens

    def take_counts(self) -> tuple[int, int]:
        """This rank's targets and tokens since the last reading."""
        counts, self._targets, self._tokens = (self._targets, self._tokens), 0, 0
        return counts

    def reading(self, targets: int, tokens: int) -> dict[str, Any]:
        now = time.perf_counter()
        seconds, self._last_reading = now - self._last_reading, now
        return {
            "tokens_per_second": targets / seconds,
            "mfu": tokens * self._seconds_per_token_at_peak / seconds,
            "time_share": self._shares(now),
        }

    def log_shares(self) -> None:
        """Unlike the last training record, this covers the last round and the last save."""
        shares = self._shares(time.perf_counter())
        log.info("Time spent on %s", ", ".join(f"{name} {s:.1%}" for name, s in shares.items()))

    def _shares(self, now: float) -> dict[str, float]:
        return {name: seconds / (now - self._started) for name, seconds in self._spent.items()}
