"""`heldout report`: write the HTML report of a run, or of several side by side."""

from pathlib import Path

from ..report.page import write_report


def report(run_dirs: list[Path]) -> None:
    print(write_report(run_dirs))
