"""A `torch.profiler` trace of a few steps."""

import logging
from pathlib import Path

import torch

from .config import ProfileConfig

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, config: ProfileConfig | None, trace: Path) -> None:
        self._steps = range(config.start, config.start + config.steps) if config else range(0)
        self._trace = trace
        self._running: torch.profiler.profile | None = None

    def before(self, step: int) -> None:
        if step not in self._steps:
            self.close()
        elif self._running is None:
            self._running = torch.profiler.profile(record_shapes=True)
            self._running.start()

    def close(self) -> None:
        if self._running is not None:
            self._running.stop()
            self._trace.parent.mkdir(exist_ok=True)
            self._running.export_chrome_trace(str(self._trace))
            self._running = None
            log.info("Wrote the profile %s", self._trace)
