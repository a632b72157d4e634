"""`heldout report`: write the HTML report of a run, or of several side by side."""

from pathlib import Path

from ...checkpointing.errors import broken_link
from ..errors import RunError
from ..report.page import write_report
from ..tracking.console import Console, show_warnings


def report(run_dirs: list[Path]) -> None:
    if link := next(filter(None, map(broken_link, run_dirs)), None):
        raise RunError(link)
    with show_warnings(Console(stderr=True)):  # stdout is only the path, for scripts
        print(write_report(run_dirs, whole=True))
