"""A `torch.profiler` trace of a few steps."""

import logging
import tempfile
from pathlib import Path

import torch

from ...checkpointing.atomic import naming
from ...checkpointing.manifest import sync
from ..errors import describe
from .config import ProfileConfig

_PAGE_BYTES = 4096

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
            try:
                self._write(self._running)
                log.info("Wrote the profile %s", self._trace)
            except OSError as error:  # no reason to stop training
                log.warning("Cannot write the profile: %s", describe(error))
            self._running = None

    def _write(self, profile: torch.profiler.profile) -> None:
        # torch reports no failed write, so it writes a draft, which is checked and then renamed.
        self._trace.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", self._trace.parent) as folder:
            draft = Path(folder, "trace.json")
            profile.export_chrome_trace(str(draft))
            with naming(self._trace), draft.open("ab") as padded:
                padded.write(b"\n" * _PAGE_BYTES)  # fails in turn, if the disk is full
            sync(draft)
            draft.replace(self._trace)
