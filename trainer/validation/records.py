"""The fields that the records of sets and groups share."""

import math
from collections.abc import Sequence

from ..tracking.measure import LOSS, Measure
from ..tracking.record import Record
from .statistics import DocumentScores, Estimate, differences, estimate, weighted_average


def header(kind: str, name: str, step: int, train_samples: int) -> Record:
    return {"kind": kind, "step": step, "set": name, "consumed_train_samples": train_samples}


def level_fields(measure: Measure, level: Estimate) -> Record:
    """Returns a loss or a metric, with its standard error and interval."""
    name, (low, high) = measure.field, level.interval() or (None, None)
    fields = measure.labels() | {name: level.mean}
    if measure == LOSS:  # above 709, exp would overflow
        fields["perplexity"] = math.inf if level.mean > 709 else math.exp(level.mean)
    return fields | {"stderr": level.stderr, f"{name}_low": low, f"{name}_high": high}


def paired_fields(scores: DocumentScores, baseline: DocumentScores | None) -> Record:
    """Returns the change from `baseline`, over the documents that are in both."""
    paired = differences(scores, baseline) if baseline else None
    count = paired.documents if paired else 0
    return _change(estimate(paired) if paired else None) | {"paired_documents": count}


def group_fields(members: Sequence[Record], average: str) -> Record:
    """Averages records that are all of losses, or all of metrics with one better direction."""
    measures = list(dict.fromkeys(map(Measure.of, members)))
    measure = measures[0]
    if len(measures) > 1:
        measure = Measure.of_metric("mean", measure.higher_is_better)
    size, whole = ("tokens", "whole_documents") if measure == LOSS else ("documents", "documents")
    weights = [member[size] if average == "micro" else 1 for member in members]
    levels = [Estimate(m[measure.field], m["stderr"], m[whole] - 1) for m in members]
    deltas = [Estimate(m["delta"], m["delta_stderr"], m["paired_documents"] - 1) for m in members]
    all_paired = all(member["delta"] is not None for member in members)
    return {
        "average": average,
        **level_fields(measure, weighted_average(levels, weights)),
        **_change(weighted_average(deltas, weights) if all_paired else None),
        **{key: sum(member[key] for member in members) for key in ("documents", size)},
        **next(({"note": member["note"]} for member in members if "note" in member), {}),
    }


def _change(delta: Estimate | None) -> Record:
    delta_low, delta_high = (delta and delta.interval()) or (None, None)
    return {
        "delta": delta and delta.mean,
        "delta_stderr": delta and delta.stderr,
        "delta_low": delta_low,
        "delta_high": delta_high,
    }
