"""Formats the names and numbers that the terminal's tables share."""

from collections import defaultdict
from collections.abc import Iterable

from ..errors import listed
from .record import Record, Verdict

VERDICT_STYLES: dict[Verdict, str] = {"better": "green", "worse": "bold red", "unclear": "dim"}
_NAMES_IN_A_NOTE = 5


def printable(text: str) -> str:
    """Spells out control characters, with which a run's files could otherwise drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def number(value: float | None, spec: str) -> str:
    if value is None:
        return "-"
    return f"{value:.2e}" if spec.endswith("f") and abs(value) >= 1e6 else format(value, spec)


def change_with_margin(record: Record, field: str = "delta") -> str:
    delta, low, high = (record.get(f"{field}{end}") for end in ("", "_low", "_high"))
    if delta is None or low is None or high is None:
        return number(delta, "+.4f")
    # Show a tiny change in scientific notation, so that a verdict never stands beside 0.0000.
    spec = ".1e" if 0 < abs(delta) < 5e-5 else ".4f"
    return f"{number(delta, '+' + spec)} ±{number((high - low) / 2, spec)}"


def noted_sets(records: Iterable[Record]) -> list[str]:
    """Returns a line for each different `note`, which names the first sets that have it."""
    noted = defaultdict(list)
    for record in records:
        if record.get("note"):
            noted[record["note"]].append(record["set"])
    return [printable(f"{listed(sets, _NAMES_IN_A_NOTE)}: {note}") for note, sets in noted.items()]
