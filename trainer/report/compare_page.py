"""Writes the page of `heldout compare`: two models' differences, by set and by document."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..tracking.record import Record
from ..tracking.verdicts import Change
from ..validation.comparison import ComparedSet
from .forest import Bar, Forest
from .movers import most_moved
from .rendering import write_page
from .runs import Series


@dataclass(frozen=True)
class _Unit:
    title: str
    size: str  # what a document's length is counted in


_UNITS = {
    "nats_per_token": _Unit("nats per token", "tokens"),
    "bits_per_byte": _Unit("bits per byte", "bytes"),
}


def write_comparison(path: Path, names: tuple[str, str], sets: Sequence[ComparedSet]) -> None:
    """`names` are those of A and B. The records' verdicts are shown as they are."""
    # Each unit has a table of its own, since the rows of a table share an axis.
    rows: dict[_Unit, dict[Series, list[Bar]]] = {}
    movers = {}
    for compared in sets:
        record, series = compared.record, ("validation", compared.record["set"])
        rows.setdefault(_UNITS[record["unit"]], {})[series] = [_bar(names[1], record)]
        if len(compared.changes):
            movers[series] = most_moved(compared.changes, compared.describe)
    forests = {unit: Forest(table) for unit, table in rows.items()}
    values = {
        "names": names,
        "forests": forests,
        "counts": sum((forest.verdicts(names[1]) for forest in forests.values()), Counter[str]()),
        "judged": sum(forest.judged for forest in forests.values()),
        "featured": [series for forest in forests.values() for series in forest.featured],
        "abridged": any(forest.gaps for forest in forests.values()),
        "movers": movers,
    }
    write_page(path, "compare.html", values)


def _bar(name: str, record: Record) -> Bar:
    difference, documents = record["difference"], record["documents"]
    if difference is None:
        return Bar(name, record["a"], record["b"], note=record.get("note") or "")
    size = f"{record['size']:,} {_UNITS[record['unit']].size}"
    coverage = f"{documents:,} document{'' if documents == 1 else 's'}, {size}"
    return Bar(
        name,
        record["a"],
        record["b"],
        difference,
        record["difference_low"],
        record["difference_high"],
        note="; ".join(filter(None, [coverage, record.get("note")])),
        change=Change(difference, record["difference_stderr"], documents),
        judgement=record["verdict"],
    )
