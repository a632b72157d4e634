"""`heldout report`: write the HTML report of a run, or of several side by side."""

from pathlib import Path

from ..report.page import write_report
from ..tracking.console import Console, show_warnings


def report(run_dirs: list[Path]) -> None:
    with show_warnings(Console(stderr=True)):  # stdout is only the path, for scripts
        print(write_report(run_dirs))
