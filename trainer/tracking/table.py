"""Builds the console table that shows each set's and group's scores after a validation round."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from .record import Record, change, verdict, within_budget

_STYLES = {"better": "green", "worse": "bold red", "unclear": "dim"}
_GAP = 2
_NARROWEST_NAME = 8


def round_table(records: Sequence[Record], width: int) -> Table:
    """Builds a table with one row for each record, to fit in `width` columns.

    If the table is too wide, the set names wrap. The numbers stay whole for as long as they fit.
    """
    columns = {
        "set": [Text(_name(record)) for record in records],
        "loss": _cells(records, "loss", ".4f"),
        "ppl": _cells(records, "perplexity", ".2f"),
        "bpb": _cells(records, "bits_per_byte", ".4f"),
    }
    if any(change(record) is not None for record in records):
        columns["change ± 95%"] = [Text(_change(record)) for record in records]
        columns["verdict"] = [_verdict(record) for record in records]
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


def _name(record: Record) -> str:
    return f"{record['set']} ({record['average']})" if record["kind"] == "group" else record["set"]


def _cells(records: Sequence[Record], field: str, spec: str) -> list[Text]:
    return [Text(_number(record.get(field), spec)) for record in records]


def _number(value: float | None, spec: str) -> str:
    if value is None:
        return "-"
    return f"{value:.2e}" if spec.endswith("f") and abs(value) >= 1e6 else format(value, spec)


def _change(record: Record) -> str:
    delta, low, high = (record.get(field) for field in ("delta", "delta_low", "delta_high"))
    if delta is None or low is None or high is None:
        return _number(delta, "+.4f")
    # Show a tiny change in scientific notation, so that a verdict never stands beside 0.0000.
    spec = ".1e" if 0 < abs(delta) < 5e-5 else ".4f"
    return f"{_number(delta, '+' + spec)} ±{_number((high - low) / 2, spec)}"


def _budget(record: Record) -> Text:
    budget = _number(record.get("max_regression"), "g")
    return Text(f"{budget} over", "bold red") if within_budget(record) is False else Text(budget)


def _verdict(record: Record) -> Text:
    if record.get("delta") is None:
        return Text("-")
    word = verdict(record.get("delta_low"), record.get("delta_high"))
    return Text(word, _STYLES[word])
