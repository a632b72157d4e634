"""Builds the console table that shows each set's and group's scores after a validation round."""

from collections import Counter
from collections.abc import Sequence

from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from .cells import VERDICT_STYLES, change_with_margin, number, printable
from .record import Record, Verdict, within_budget
from .verdicts import Change, judge

_GAP = 2
_NARROWEST_NAME = 8


def round_table(records: Sequence[Record], width: int) -> Table:
    """Builds a table with one row for each record, to fit in `width` columns.

    If the table is too wide, the set names wrap. The numbers stay whole for as long as they fit.
    """
    columns = {
        "set": [Text(printable(_name(record))) for record in records],
        "loss": _cells(records, "loss", ".4f"),
        "ppl": _cells(records, "perplexity", ".2f"),
        "bpb": _cells(records, "bits_per_byte", ".4f"),
    }
    if any(changes := [Change.of(record) for record in records]):
        columns["change ± 95%"] = [Text(change_with_margin(record)) for record in records]
        columns["verdict"] = list(map(_verdict, records, judge(changes)))
    if any(record.get("max_regression") is not None for record in records):
        columns["budget"] = [_budget(record) for record in records]
    columns["docs"] = _cells(records, "documents", ",")
    columns["tokens"] = _cells(records, "tokens", ",")

    widths = {
        header: max(cell_len(header), *(cell.cell_len for cell in cells))
        for header, cells in columns.items()
    }
    excess = max(0, sum(widths.values()) + _GAP * (len(widths) - 1) - width)
    widths["set"] = min(widths["set"], max(widths["set"] - excess, _NARROWEST_NAME))

    table = Table(box=None, pad_edge=False, header_style="dim")
    for header, cells_wide in widths.items():
        is_text = header in ("set", "verdict", "budget")
        table.add_column(
            header, justify="left" if is_text else "right", max_width=cells_wide, overflow="fold"
        )
    for row in zip(*columns.values(), strict=True):
        table.add_row(*row)
    return table


def verdict_summary(changes: Sequence[Change | None]) -> str | None:
    """Counts a table's verdicts, and says that they are corrected while its intervals are not."""
    if not (tested := [entry for entry in changes if entry and entry.testable]):
        return None
    counts = Counter(judge([entry for entry in changes if entry]))
    words = ", ".join(f"{counts[word]:,} {word}" for word in VERDICT_STYLES if counts[word])
    among = f"for {len(tested):,} comparisons and " if len(tested) > 1 else ""
    return f"{words}. Verdicts are corrected {among}for skew; each ± is a plain 95% interval."


def _name(record: Record) -> str:
    return f"{record['set']} ({record['average']})" if record["kind"] == "group" else record["set"]


def _cells(records: Sequence[Record], field: str, spec: str) -> list[Text]:
    return [Text(number(record.get(field), spec)) for record in records]


def _budget(record: Record) -> Text:
    budget = number(record.get("max_regression"), "g")
    return Text(f"{budget} over", "bold red") if within_budget(record) is False else Text(budget)


def _verdict(record: Record, verdict: Verdict) -> Text:
    return Text("-") if record.get("delta") is None else Text(verdict, VERDICT_STYLES[verdict])
