"""`heldout compare`: say on which sets model B is better than model A, and by how much."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rich.table import Table
from rich.text import Text

from ..devices.cpu import keep_freed_memory
from ..errors import RunError, describe
from ..recipe.of_comparison import ComparisonRequest
from ..report.compare_page import write_comparison
from ..report.rendering import is_someone_elses
from ..setup.compare import compare_models
from ..setup.session import connect
from ..tracking.cells import VERDICT_STYLES, change_with_margin, noted_sets, number, printable
from ..tracking.console import Console
from ..tracking.measure import LOSS, Measure, can_be_paired
from ..tracking.record import Record
from .json_output import record_printer

_UNITS = {"nats_per_token": "nats/token", "bits_per_byte": "bits/byte"}


def compare(request: ComparisonRequest, page: Path, as_json: bool) -> None:
    keep_freed_memory()
    with record_printer(as_json) as print_records, ExitStack() as stack:
        session = connect(request.settings, stack, stderr=as_json)
        session.world.from_first(lambda: _check_page(page))
        names, sets = compare_models(request, session)
        records = [entry.record for entry in sets]
        session.console.close()  # its progress bar would stay under the table
        _show(session.console, names, records)
        print_records(records)
        session.world.from_first(lambda: write_comparison(page, names, sets))
        session.console.say(f"Wrote {page}{_listed_on_the_page(records)}")


def _check_page(page: Path) -> None:
    if page.is_dir():
        raise RunError(f"--page: {page} is a folder; name a file, such as {page / 'compare.html'}")
    if is_someone_elses(page):
        raise RunError(f"--page: {page} is not a page that heldout wrote; name another file")
    try:  # now, so that a full or read-only disk does not waste the scoring
        with tempfile.TemporaryFile(dir=page.parent) as trial:
            trial.write(b"trial")
    except OSError as error:
        cause = describe(OSError(error.errno, error.strerror, str(page.parent.absolute())))
        raise RunError(f"--page: cannot write in {cause}") from error


def _listed_on_the_page(records: Sequence[Record]) -> str:
    lists = dict.fromkeys(
        "documents that moved most" if Measure.of(record) == LOSS else "questions that flipped"
        for record in records
        if can_be_paired(record)
    )
    return f", with the {' and the '.join(lists)}" if lists else ""


def _show(console: Console, names: tuple[str, str], records: Sequence[Record]) -> None:
    console.say(f"A: {names[0]}\nB: {names[1]}", "bold")
    console.table(_table(records))
    verdicts = Counter(r["verdict"] for r in records if r["documents"] and can_be_paired(r))
    console.say(
        f"B is better on {verdicts['better']:,} and worse on {verdicts['worse']:,} of "
        f"{verdicts.total():,} set{'s' * (verdicts.total() > 1)}."
    )
    console.say(
        "Each interval is a plain 95% one. The verdicts are corrected for skew and the number of "
        "sets.",
        "dim",
    )
    for note in noted_sets(records):
        console.say(note)


def _table(records: Sequence[Record]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in ("set", "unit", "A", "B", "B − A ± 95%", "verdict", "docs"):
        is_text = header in ("set", "unit", "verdict")
        table.add_column(
            header, justify="left" if is_text else "right", overflow="fold", no_wrap=header != "set"
        )
    for record in records:
        if record["difference"] is None:
            table.add_row(Text(printable(record["set"])), *"----", Text("skipped", "dim"), "0")
            continue
        verdict = Text(record["verdict"], VERDICT_STYLES[record["verdict"]])
        table.add_row(
            Text(printable(record["set"])),
            Text(printable(_unit(record))),
            number(record["a"], ".4f"),
            number(record["b"], ".4f"),
            change_with_margin(record, "difference"),
            verdict if can_be_paired(record) else "-",
            f"{record['documents']:,}",
        )
    return table


def _unit(record: Record) -> str:
    if (measure := Measure.of(record)) == LOSS:
        return _UNITS[record["unit"]]
    # The arrow points the better way. A filter's name is left to the set's, to keep the row short.
    return f"{measure.unfiltered().name} {'↑' if measure.higher_is_better else '↓'}"
