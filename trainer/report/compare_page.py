"""Writes the page of `heldout compare`: two models' differences, by set and by document."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..tracking.measure import LOSS, Measure, can_be_paired
from ..tracking.record import Record
from ..tracking.verdicts import Change
from ..validation.comparison import ComparedSet
from .flips import Flips, flipped
from .forest import Bar, Forest, Forests
from .movers import most_moved
from .rendering import write_page
from .runs import Series


@dataclass(frozen=True)
class _Unit:
    title: str
    size: str | None  # what a document's length is counted in; None for a task's questions
    measure: Measure = LOSS


_UNITS = {
    "nats_per_token": _Unit("nats per token", "tokens"),
    "bits_per_byte": _Unit("bits per byte", "bytes"),
}


def write_comparison(path: Path, names: tuple[str, str], sets: Sequence[ComparedSet]) -> None:
    """`names` are those of A and B. The records' verdicts are shown as they are."""
    rows: dict[_Unit, dict[Series, list[Bar]]] = {}
    movers, flips = {}, {}
    tasks = sum(compared.answers is not None for compared in sets)
    for compared in sets:
        record, unit = compared.record, _unit(compared.record)
        series = "validation" if unit.measure == LOSS else "task", record["set"]
        rows.setdefault(unit, {})[series] = [_bar(names[1], record, unit)]
        if unit.measure == LOSS and len(compared.changes):
            movers[series] = most_moved(compared.changes, compared.describe)
        elif compared.answers and can_be_paired(record):
            flips[series] = _described(flipped(*compared.answers, unit.measure, tasks), compared)
    units = {Forest(table, unit.measure): unit for unit, table in rows.items()}
    forests = Forests(units)
    values = {
        "names": names,
        "forests": forests,
        "units": units,
        "abridged": forests.abridged,
        "movers": movers,
        "flips": flips,
    }
    write_page(path, "compare.html", values)


def _unit(record: Record) -> _Unit:
    measure = Measure.of(record).unfiltered()
    return _UNITS[record["unit"]] if measure == LOSS else _Unit(measure.name, None, measure)


def _described(found: Flips, compared: ComparedSet) -> Flips:
    for flip in found.worse + found.better:
        flip.file, flip.line, flip.question = compared.describe(flip.document)
    return found


def _bar(name: str, record: Record, unit: _Unit) -> Bar:
    difference, documents = record["difference"], record["documents"]
    if difference is None:
        return Bar(name, record["a"], record["b"], note=record.get("note") or "")
    coverage = f"{documents:,} {'document' if unit.size else 'question'}{'s' * (documents != 1)}"
    if unit.size:
        coverage += f", {record['size']:,} {unit.size}"
    return Bar(
        name,
        record["a"],
        record["b"],
        difference,
        record["difference_low"],
        record["difference_high"],
        note="; ".join(filter(None, [documents and coverage, record.get("note")])),
        change=Change.in_measure(unit.measure, difference, record["difference_stderr"], documents),
        judgement=record["verdict"],
        has_interval=can_be_paired(record),
    )
