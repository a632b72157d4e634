"""Brings a run's report and dashboards up to date as `heldout score` ends."""

import logging
import time
from pathlib import Path

from ...checkpointing.lock import lock_holder
from ..errors import RunError
from ..recipe.of_run import stored_recipe
from ..report.page import write_report
from ..tracking import following
from ..tracking.config import LoggingConfig
from ..tracking.log import CLOSING_SECONDS, sync
from ..tracking.record import metrics_path
from ..tracking.scores import scores_folder
from ..tracking.status import read_status

log = logging.getLogger(__name__)


def publish(run_dir: Path, config: LoggingConfig) -> None:
    """Writes the report, and updates the dashboards unless a live trainer does."""
    if not metrics_path(scores_folder(run_dir)).exists():
        return
    log.info("Report: %s", write_report([run_dir], writer="score"))
    if not config.dashboards:
        return
    deadline = time.monotonic() + CLOSING_SECONDS
    while (state := read_status(run_dir).state) != "alive" and time.monotonic() < deadline:
        if not _has_a_holder(run_dir):  # a trainer that has ended is still closing its dashboards
            break
        time.sleep(following.POLL_SECONDS)
    if state == "alive":
        return
    try:
        params = stored_recipe(run_dir).resolved()
        sync(run_dir, config, params, failed=state == "failed", seconds=2 * CLOSING_SECONDS)
    except RunError as error:
        log.warning("%s. The scores are stored; `heldout sync %s` sends them", error, run_dir)


def _has_a_holder(run_dir: Path) -> bool:
    try:
        return lock_holder(run_dir) is not None
    except OSError:
        return False
