"""Says what a set's number is and which way is better, so that no reader assumes a loss."""

from dataclasses import dataclass, replace
from typing import Self

from .record import Record


@dataclass(frozen=True)
class Measure:
    """What a set or a group is scored by. The default is a loss."""

    name: str = "loss"  # for people: `loss`, or a task's metric, such as `acc`
    field: str = "loss"  # the record's field that holds it; FIELD_low and FIELD_high bound it
    higher_is_better: bool = False

    @classmethod
    def of_metric(cls, name: str, higher_is_better: bool) -> Self:
        return cls(name, "value", higher_is_better)

    @classmethod
    def of(cls, record: Record) -> Self:
        """Reads the measure of a set's, a group's or a comparison's record."""
        if "metric" not in record:
            return cls()
        return cls.of_metric(record["metric"], record["higher_is_better"])

    def labels(self) -> Record:
        """Returns the fields from which `of` reads this measure."""
        if self == LOSS:
            return {}
        return {"metric": self.name, "higher_is_better": self.higher_is_better}

    def unfiltered(self) -> Self:
        """Drops the filter from a name such as `exact_match,strict-match`, leaving its unit."""
        return replace(self, name=self.name.partition(",")[0])

    def badness(self, amount: float) -> float:
        """Returns a value or a change with the sign at which lower is better."""
        return -amount if self.higher_is_better else amount


LOSS = Measure()


def value_of(record: Record) -> float | None:
    value: float | None = record.get(Measure.of(record).field)
    return value


def regression(record: Record) -> float | None:
    """Returns how much worse than its baseline a set is, or None if it has no baseline."""
    delta = record.get("delta")
    return None if delta is None else Measure.of(record).badness(delta)


def within_budget(record: Record) -> bool | None:
    """Returns None without a budget or a baseline. A change of NaN is not within any budget."""
    worse_by, budget = regression(record), record.get("max_regression")
    return None if worse_by is None or budget is None else bool(worse_by <= budget)


def can_be_paired(record: Record) -> bool:
    """False for a metric that is no mean over questions, such as BLEU, as its `note` explains.

    A comparison's note may be about something else, so that is told by its missing error too.
    """
    has_error = any(record.get(f"{of}_stderr") is not None for of in ("delta", "difference"))
    return Measure.of(record) == LOSS or has_error or not record.get("note")
