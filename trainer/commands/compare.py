"""`heldout compare`: say on which sets model B is better than model A, and by how much."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rich.table import Table
from rich.text import Text

from ..devices.cpu import keep_freed_memory
from ..errors import RunError
from ..recipe.of_comparison import ComparisonRequest
from ..report.compare_page import write_comparison
from ..setup.compare import compare_models
from ..setup.session import connect
from ..tracking.cells import VERDICT_STYLES, change_with_margin, printable
from ..tracking.console import Console
from ..tracking.record import Record
from .json_output import record_printer

_UNITS = {"nats_per_token": "nats/token", "bits_per_byte": "bits/byte"}
_NAMES_IN_A_NOTE = 5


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
        session.console.say(f"Wrote {page}, with the documents that moved most")


def _check_page(page: Path) -> None:
    if page.is_dir():
        raise RunError(f"--page: {page} is a folder; name a file, such as {page / 'compare.html'}")
    if not (page.parent.is_dir() and os.access(page.parent, os.W_OK)):
        raise RunError(f"--page: cannot write in {page.parent.absolute()}; choose another folder")


def _show(console: Console, names: tuple[str, str], records: Sequence[Record]) -> None:
    console.say(f"A: {names[0]}\nB: {names[1]}", "bold")
    console.table(_table(records))
    verdicts = Counter(record["verdict"] for record in records if record["documents"])
    console.say(
        f"B is better on {verdicts['better']:,} and worse on {verdicts['worse']:,} of "
        f"{verdicts.total():,} set{'s' * (verdicts.total() > 1)}."
    )
    console.say(
        "Each interval is a plain 95% one. The verdicts are corrected for skew and the number of "
        "sets.",
        "dim",
    )
    noted = defaultdict(list)
    for record in records:
        if "note" in record:
            noted[record["note"]].append(record["set"])
    for note, sets in noted.items():
        more = len(sets) - _NAMES_IN_A_NOTE
        shown = ", ".join(sets[:_NAMES_IN_A_NOTE]) + (f" and {more:,} more" if more > 0 else "")
        console.say(printable(f"{shown}: {note}"))


def _table(records: Sequence[Record]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in ("set", "unit", "A", "B", "B − A ± 95%", "verdict", "docs"):
        is_text = header in ("set", "unit", "verdict")
        table.add_column(
            header, justify="left" if is_text else "right", overflow="fold", no_wrap=header != "set"
        )
    for record in records:
        if not record["documents"]:
            table.add_row(Text(printable(record["set"])), *"----", Text("skipped", "dim"), "0")
            continue
        table.add_row(
            Text(printable(record["set"])),
            _UNITS[record["unit"]],
            f"{record['a']:.4f}",
            f"{record['b']:.4f}",
            change_with_margin(record, "difference"),
            Text(record["verdict"], VERDICT_STYLES[record["verdict"]]),
            f"{record['documents']:,}",
        )
    return table
