"""Runs a Python program and times it from outside, by when its lines of output arrive."""

import os
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

HERE = Path(__file__).parent
WARM_UP_STEPS = 2
# transformers imports any of these dashboards that is installed.
NO_TELEMETRY = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_AUTO_LOG_ENV_DETAILS": "false",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass
class Output:
    lines: list  # (when it arrived, text)
    peak_gb: float

    def matches(self, pattern):
        return [(at, m) for at, line in self.lines if (m := re.match(pattern, line))]

    def step_seconds(self):
        """The time of each step after the warm-up."""
        steps = self.matches(r"step \d")[WARM_UP_STEPS - 1 :]
        return [end - start for (start, _), (end, _) in pairwise(steps)]

    def between(self, first, second):
        starts = [at for at, _ in self.matches(first)]
        return [end - max(s for s in starts if s <= end) for end, _ in self.matches(second)]


def run(*command, **environment):
    child = subprocess.Popen(
        [sys.executable, *map(str, command)],
        env=os.environ | NO_TELEMETRY | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    lines = [(time.perf_counter(), line) for line in child.stdout]
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("".join(line for _, line in lines[-30:]))
    return Output(lines, usage.ru_maxrss * 1024 / 1e9)


def spread(values, digits=0):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def ratios(ours, theirs):
    return spread([a / b for a, b in zip(ours, theirs, strict=True)], 2)
