"""Starts and controls the process that mirrors a run to one dashboard. It runs `worker.py`.

Each dashboard gets its own process because the client libraries draw from the global random
generator, install signal and exit handlers, print, and block for minutes when a service is down.
The worker reads `metrics.jsonl` for itself, so a backlog waits on disk and costs the trainer
nothing.
"""

import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .config import LoggingConfig

logger = logging.getLogger(__name__)

FINISHED, FAILED = b"0", b"1"

# Environment variables for the worker. The user's own environment overrides them.
_DEFAULTS = {
    "COMET_AUTO_LOG_ENV_DETAILS": "false",  # it would query the cloud's metadata address
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the worker retries, after asking what arrived
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "WANDB_ERROR_REPORTING": "false",
}


@dataclass(frozen=True)
class MirrorSpec:
    """Everything that a worker process is told when it starts.

    The "check" task only tests the library and the credentials, "follow" mirrors a live run, and
    "sync" sends what an existing run's dashboard lacks.
    """

    dashboard: str
    config: LoggingConfig
    task: Literal["check", "follow", "sync"]
    run_dir: Path = Path()
    params: dict[str, Any] = field(default_factory=dict)
    from_scratch: bool = False
    closing_seconds: float | None = None
    earlier_bytes: int = 0  # of the log, when the job that is followed began


class Mirror:
    """The trainer's handle on the process that feeds one dashboard."""

    def __init__(self, spec: MirrorSpec, on_problem: Callable[[str], None]) -> None:
        self._spec, self._on_problem = spec, on_problem
        self._complained = False
        self._deadline: float | None = None
        self._process = subprocess.Popen(
            # -P stops a `wandb` folder in the working directory from shadowing the library.
            [sys.executable, "-P", "-m", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # the libraries print addresses with their passwords
            env=_DEFAULTS | os.environ,
            start_new_session=True,  # so that it can still close the run if the trainer is killed
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._tell(pickle.dumps(spec))

    def finish(self, *, failed: bool = False) -> None:
        if self._spec.closing_seconds is not None:
            self._deadline = time.monotonic() + self._spec.closing_seconds
        self._tell(FAILED if failed else FINISHED)
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def wait(self) -> None:
        try:
            self._process.wait(self._deadline and max(0, self._deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            if self._spec.task != "check":
                self._complain(f"gave up waiting after {self._spec.closing_seconds:g} s")
            self._complained = True
        finally:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._listener.join()

    def _tell(self, message: bytes) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # the listener reports a worker that has died
            self._process.stdin.write(message)
            self._process.stdin.flush()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as messages:
            for line in messages:
                kind, text = json.loads(line)
                if kind == "problem":
                    self._complain(text)
                else:
                    logger.info("%s: %s", self._spec.dashboard, text)
        if status := self._process.wait():
            self._complain(f"its process ended with status {status}")

    def _complain(self, problem: str) -> None:
        if not self._complained:
            self._complained = True
            self._on_problem(f"logging.{self._spec.dashboard}: {problem}")
