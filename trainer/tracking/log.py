"""Writes a run's `metrics.jsonl`, and starts the processes that mirror it to dashboards."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...checkpointing.atomic import naming
from ..errors import RunError
from .config import LoggingConfig
from .latest import last_loss
from .mirror import Mirror, MirrorSpec
from .record import Record, append_records, metrics_path, require_metrics
from .tail import open_to_append

logger = logging.getLogger(__name__)

CLOSING_SECONDS = 60.0
_CHECK_SECONDS = 20.0


class RunLog:
    """Appends to `metrics.jsonl`, which each dashboard follows from a process of its own.

    Only rank 0 has one. So that every rank can stop with the same message, a write that fails
    only sets `failure`, and `make_durable` raises it.
    """

    def __init__(
        self,
        run_dir: Path,
        config: LoggingConfig,
        *,
        params: Mapping[str, Any],
        closing_seconds: float = CLOSING_SECONDS,
    ) -> None:
        self._path = metrics_path(run_dir)
        self._file = open_to_append(self._path)
        self.failure: OSError | None = None
        self.last_loss = last_loss(run_dir)  # the step and loss of the log's last update
        size = self._path.stat().st_size
        self._mirrors = [
            Mirror(
                MirrorSpec(
                    name, config, "follow", run_dir, dict(params), size == 0, closing_seconds, size
                ),
                on_problem=lambda problem: logger.warning(
                    "%s. The run is not affected; `heldout sync %s` fills any gap", problem, run_dir
                ),
            )
            for name in config.dashboards
        ]

    def write(self, records: Sequence[Record]) -> None:
        if self.failure:  # a line may be half written, and must stay the last
            return
        try:
            append_records(self._file, records)
        except OSError as error:
            self.failure = error
        for record in records:
            if record["kind"] == "train":
                self.last_loss = record["step"], repr(record.get("loss"))

    def make_durable(self) -> None:
        with naming(self._path):
            if self.failure:
                raise self.failure
            os.fsync(self._file.fileno())

    def close(self, *, failed: bool = False) -> None:
        """Closes the log, giving the dashboards up to `closing_seconds` to catch up.

        With `failed`, the dashboards that show a run's status mark it as failed.
        """
        mirrors, self._mirrors = self._mirrors, []
        for mirror in mirrors:
            mirror.finish(failed=failed)
        for mirror in mirrors:
            mirror.wait()
        self._file.close()


def check_dashboards(config: LoggingConfig) -> None:
    """Raises `RunError` if a dashboard's library or credentials are missing.

    A service that is merely down passes the check, because its worker retries during the run.
    """
    services = [name for name in config.dashboards if name != "tensorboard"]
    _run_to_the_end(
        [MirrorSpec(name, config, "check", closing_seconds=_CHECK_SECONDS) for name in services]
    )


def sync(
    run_dir: Path,
    config: LoggingConfig,
    params: Mapping[str, Any],
    *,
    failed: bool = False,
    seconds: float | None = None,
) -> None:
    """Sends each dashboard the records that it lacks, within `seconds` if that is given."""
    require_metrics(run_dir)
    specs = [
        MirrorSpec(name, config, "sync", run_dir, dict(params), closing_seconds=seconds)
        for name in config.dashboards
    ]
    _run_to_the_end(specs, failed=failed)


def _run_to_the_end(specs: Sequence[MirrorSpec], *, failed: bool = False) -> None:
    problems: list[str] = []
    mirrors = [Mirror(spec, on_problem=problems.append) for spec in specs]
    for mirror in mirrors:
        mirror.finish(failed=failed)
    for mirror in mirrors:
        mirror.wait()
    if problems:
        raise RunError("\n".join(sorted(problems)))
