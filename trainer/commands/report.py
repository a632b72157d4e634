"""`heldout report`: write the HTML report of a run, or of several side by side."""

import re
import sys
from pathlib import Path

from ...checkpointing.errors import broken_link
from ..errors import RunError
from ..report.page import write_report
from ..tracking.console import Console, show_warnings
from ..tracking.output import LossyStream

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def report(run_dirs: list[Path]) -> None:
    if link := next(filter(None, map(broken_link, run_dirs)), None):
        raise RunError(link)
    with show_warnings(Console(stderr=True)):  # stdout is only the path, for scripts
        path = str(write_report(run_dirs, whole=True))
    # `sys.stdout` also spells out unusual spaces and joiners, and a script could not open that.
    unescaped = LossyStream.of(sys.stdout)
    print(path, file=sys.stdout if unescaped.is_terminal or _CONTROL.search(path) else unescaped)
