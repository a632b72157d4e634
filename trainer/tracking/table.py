"""Builds the console tables that show each set's and group's scores after a validation round."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from .cells import VERDICT_STYLES, change_with_margin, noted_sets, number, printable
from .measure import LOSS, Measure, can_be_paired, regression, value_of, within_budget
from .record import Record, Verdict, change
from .verdicts import Change, judge

_GAP = 2
_NARROWEST_NAME = 8
_MOST_ROWS_OF_A_TASK = 12
_ROWS_AT_EACH_END = 3

# Each table's fields before the change and after it, as header -> (field, format).
Fields = Mapping[str, tuple[str, str]]
_LOSSES = {"loss": ("loss", ".4f"), "ppl": ("perplexity", ".2f"), "bpb": ("bits_per_byte", ".4f")}
_LOSS_COUNTS = {"docs": ("documents", ","), "tokens": ("tokens", ",")}
_VALUES = {"value": ("value", ".4f"), "stderr": ("stderr", ".4f")}
_QUESTIONS = {"questions": ("documents", ",")}
_CUT = {"cut": ("cut_documents", ",")}


class JudgedRecord(NamedTuple):
    record: Record
    verdict: Verdict


def round_tables(records: Sequence[Record], width: int, *, abridge: bool) -> Iterator[Table | Text]:
    """Yields a table of the losses, a table of the tasks, and the notes that go under them.

    The verdicts of both tables are given together. With `abridge`, a task that has many subtasks
    shows only some of them.
    """
    changes = [Change.of(record) for record in records]
    rows = list(map(JudgedRecord, records, judge(changes)))
    if losses := [row for row in rows if Measure.of(row.record) == LOSS]:
        yield _table(losses, "set", _LOSSES, _LOSS_COUNTS, width)
    if tasks := [row for row in rows if Measure.of(row.record) != LOSS]:
        shown, notes = _abridged(tasks) if abridge else (tasks, [])
        is_cut = any(row.record.get("cut_documents") for row in shown)
        yield _table(shown, "task", _VALUES, _QUESTIONS | (_CUT if is_cut else {}), width)
        notes += noted_sets(row.record for row in shown)
        yield from (Text(note, "dim") for note in notes)
    if summary := verdict_summary(changes):
        yield Text(summary, "dim")


def verdict_summary(changes: Sequence[Change | None]) -> str | None:
    """Counts a table's verdicts, and says that they are corrected while its intervals are not."""
    if not (tested := [entry for entry in changes if entry and entry.testable]):
        return None
    words = _counted(judge([entry for entry in changes if entry]))
    among = f"for {len(tested):,} comparisons and " if len(tested) > 1 else ""
    return f"{words}. Verdicts are corrected {among}for skew; each ± is a plain 95% interval."


def _table(
    rows: Sequence[JudgedRecord], title: str, scores: Fields, counts: Fields, width: int
) -> Table:
    """Builds a table with one row for each record, to fit in `width` columns.

    If the table is too wide, the set names wrap. The numbers stay whole for as long as they fit.
    """
    records = [row.record for row in rows]
    columns = {title: [Text(printable(_name(record))) for record in records]}
    columns |= _columns(records, scores)
    if any(change(record) is not None for record in records):
        columns["change ± 95%"] = [Text(change_with_margin(record)) for record in records]
        columns["verdict"] = [_verdict(*row) for row in rows]
    if any(record.get("max_regression") is not None for record in records):
        columns["budget"] = [_budget(record) for record in records]
    columns |= _columns(records, counts)

    widths = {
        header: max(cell_len(header), *(cell.cell_len for cell in cells))
        for header, cells in columns.items()
    }
    excess = max(0, sum(widths.values()) + _GAP * (len(widths) - 1) - width)
    widths[title] = min(widths[title], max(widths[title] - excess, _NARROWEST_NAME))

    table = Table(box=None, pad_edge=False, header_style="dim")
    for header, cells_wide in widths.items():
        is_text = header in (title, "verdict", "budget")
        table.add_column(
            header, justify="left" if is_text else "right", max_width=cells_wide, overflow="fold"
        )
    for cells in zip(*columns.values(), strict=True):
        table.add_row(*cells)
    return table


def _abridged(rows: Sequence[JudgedRecord]) -> tuple[list[JudgedRecord], list[str]]:
    """Keeps the groups and, of a large task, the worst, the best and those over their budgets."""
    by_task = defaultdict(list)
    for row in rows:
        if row.record["kind"] != "group":
            by_task[row.record["set"].partition("/")[0]].append(row)
    hidden, notes = set(), []
    for task, members in by_task.items():
        if len(members) <= _MOST_ROWS_OF_A_TASK:
            continue
        middle = sorted(members, key=_standing)[_ROWS_AT_EACH_END:-_ROWS_AT_EACH_END]
        if not (middle := [row for row in middle if within_budget(row.record) is not False]):
            continue
        hidden |= {id(row) for row in middle}
        verdicts = _counted(row.verdict for row in middle if Change.of(row.record))
        notes.append(
            f"{printable(task)}: {len(middle):,} more{f' ({verdicts})' * bool(verdicts)}, "
            "between its best and its worst; `heldout status` lists them all"
        )
    return [row for row in rows if id(row) not in hidden], notes


def _standing(row: JudgedRecord) -> tuple[int, float]:
    """Sorts from best to worst: by verdict and change, or by value where there is no change."""
    record, side = row.record, ("better", "unclear", "worse").index(row.verdict)
    if change(record) is None:
        return side, Measure.of(record).badness(value_of(record) or 0)
    return side, regression(record) or 0


def _counted(verdicts: Iterable[Verdict]) -> str:
    counts = Counter(verdicts)
    return ", ".join(f"{counts[word]:,} {word}" for word in VERDICT_STYLES if counts[word])


def _name(record: Record) -> str:
    return f"{record['set']} ({record['average']})" if record["kind"] == "group" else record["set"]


def _columns(records: Sequence[Record], fields: Fields) -> dict[str, list[Text]]:
    return {
        header: [Text(number(record.get(field), spec)) for record in records]
        for header, (field, spec) in fields.items()
    }


def _budget(record: Record) -> Text:
    budget = number(record.get("max_regression"), "g")
    return Text(f"{budget} over", "bold red") if within_budget(record) is False else Text(budget)


def _verdict(record: Record, verdict: Verdict) -> Text:
    if record.get("delta") is None or not can_be_paired(record):
        return Text("-")
    return Text(verdict, VERDICT_STYLES[verdict])
