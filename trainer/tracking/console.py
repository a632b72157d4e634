"""Shows a run's progress: as bars on a terminal, or as plain lines in a log file."""

import logging
import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TextIO, cast

import rich.console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column, Table
from rich.text import Text

from .cells import printable
from .output import LossyStream, printable_lines
from .record import SCORE_KINDS, Record
from .samples import console_lines
from .table import round_tables

_QUIET_SECONDS = 30.0  # between a log file's lines about scoring or tokenising
_UNLIMITED_WIDTH = 100_000
_A_CENTURY = 100 * 365 * 86400


class _PlainRich(rich.console.Console):
    """Shows the strings in a table as text, whatever characters they hold."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable_lines(text), **options)


class Console:
    """No text that it is given can drive the terminal, and no failure to write is raised."""

    def __init__(self, *, enabled: bool = True, stderr: bool = False) -> None:
        self.enabled = enabled
        self._stream = LossyStream.of(sys.stderr if stderr else sys.stdout)
        file = cast(TextIO, self._stream)
        self._out = _PlainRich(file=file, markup=False, emoji=False, highlight=False)
        self._live = enabled and self._out.is_interactive
        if not self._live:
            self._out.width = _UNLIMITED_WIDTH
        self._bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(max_width=24)),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._out,
            refresh_per_second=4,
            transient=True,
            redirect_stdout=not stderr,
        )
        self._training: TaskID | None = None
        self._working: TaskID | None = None
        self._total: int | None = None
        self._timed_from: tuple[int, float] | None = None
        self._name_shown: str | None = None
        self._shown_at = 0.0

    def say(self, text: str, style: str = "") -> None:
        if self.enabled:
            self._out.print(Text(printable_lines(text), style), soft_wrap=True)

    def warn(self, text: str) -> None:
        """A warning goes with the other lines, or else to stderr if they are being lost."""
        failures = self._stream.failures
        self.say(f"warning: {text}", "yellow")
        if self._stream.failures > failures:
            Console(stderr=True).say(f"warning: {text}", "yellow")

    def start_training(self, step: int, total: int | None) -> None:
        self._total, self._timed_from = total, None
        self._stream.treat_as_log("The run goes on, and `heldout status` shows where it stands.")
        if self._live:
            self._bars.start()
            status = _fraction(step, total)
            self._training = self._bars.add_task("step", total=total, completed=step, status=status)

    def train(self, record: Record) -> None:
        self._end_work()
        step, loss = record["step"], record["loss"]
        parts = [_fraction(step, self._total), "no targets" if loss is None else f"loss {loss:.4f}"]
        if not self._live:
            parts += [f"{name} {value:.3g}" for name, value in record.get("aux", {}).items()]
            parts += [f"grad norm {record['grad_norm']:.3g}", f"lr {record['lr']:.3g}"]
        parts.append(f"{record['tokens_per_second']:,.0f} tokens/s")
        if record.get("mfu") is not None:
            parts.append(f"MFU {record['mfu']:.0%}")
        if record.get("skipped"):
            parts.append(f"{record['skipped']:,} skipped")
        if (left := self._time_left(step)) is not None:
            parts.append(f"{left} left")
        if self._training is None:
            self.say("step " + "  ".join(parts))
        else:
            self._bars.update(self._training, completed=step, status="  ".join(parts))

    def scoring(self, set_name: str, done: int, total: int | None, unit: str = "samples") -> None:
        self._work("scoring", set_name, done, total, f"{_fraction(done, total)} {unit}")

    def tokenising(self, label: str, done: int, total: int | None, seconds: float) -> None:
        """Shows the progress of tokenising a source. `done` and `total` are in bytes."""
        status = f"{done / 1e6:,.1f} MB at {done / 1e6 / seconds:.1f} MB/s"
        self._work("tokenising", label, done, total, status)

    def round(self, records: Sequence[Record], *, abridge: bool = True) -> None:
        """Shows a round's results. `abridge` leaves out most subtasks of a task that has many."""
        self._end_work()
        if not (self.enabled and records):
            return
        title = "Test" if records[0]["kind"] == "test" else "Validation"
        self.say(f"{title} at step {records[0]['step']:,}", "bold")
        scores = [record for record in records if record["kind"] in SCORE_KINDS]
        for part in round_tables(scores, self._out.width, abridge=abridge):
            self._out.print(part)
        for line in console_lines([record for record in records if record["kind"] == "sample"]):
            self.say(line)

    def table(self, table: Table) -> None:
        if self.enabled:
            for cell in (cell for column in table.columns for cell in column.cells):
                if isinstance(cell, Text):
                    cell.plain = printable(cell.plain)
            self._out.print(table)

    def close(self) -> None:
        if self._live:
            self._bars.stop()

    def _work(self, verb: str, name: str, done: int, total: int | None, status: str) -> None:
        name, now = printable(name), time.monotonic()
        if self._live:
            if name == self._name_shown and now - self._shown_at < 0.1:
                return
            self._show_bar(name, done, total, status)
        elif self._name_shown is not None:  # work that ends quickly prints no progress line
            if now - self._shown_at < _QUIET_SECONDS:
                return
            self.say(f"{verb} {name}  {status}")
        self._name_shown, self._shown_at = name, now

    def _show_bar(self, name: str, done: int, total: int | None, status: str) -> None:
        if self._working is None:
            self._bars.start()
            self._working = self._bars.add_task(name, total=total, status=status)
        elif name != self._name_shown:
            # Set directly, because rich's `update` cannot reset a total to None (unknown).
            self._bars.tasks[self._bars.task_ids.index(self._working)].total = total
        self._bars.update(self._working, description=name, completed=done, status=status)

    def _end_work(self) -> None:
        if self._working is not None:
            self._bars.remove_task(self._working)
        self._working = self._name_shown = None

    def _time_left(self, step: int) -> timedelta | None:
        # Timed from the first record, since the steps before it include compilation.
        now = time.monotonic()
        self._timed_from = first_step, started = self._timed_from or (step, now)
        if self._total is None or step <= first_step:
            return None
        seconds_per_step = (now - started) / (step - first_step)
        seconds = seconds_per_step * (self._total - step)
        # A run that is meant to go on until it is stopped may have any number of steps.
        return timedelta(seconds=math.ceil(seconds)) if seconds < _A_CENTURY else None


def _fraction(done: int, total: int | None) -> str:
    return f"{done:,}" if total is None else f"{done:,}/{total:,}"


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        # Only one rank's console is on, but any rank may meet something that the others do not.
        if not self.console.enabled and getattr(record, "lone_rank", False):
            Console(stderr=True).warn(record.getMessage())
        elif record.levelno >= logging.WARNING:
            self.console.warn(record.getMessage())
        else:
            self.console.say(record.getMessage())


@contextmanager
def show_warnings(console: Console) -> Iterator[None]:
    """Sends the package's notices and warnings to `console`, and nowhere else."""
    logger, handler = logging.getLogger("heldout"), _ConsoleHandler(console)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
