"""Turns the scores of a set or a group into the fields of the record that is logged."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..state import TrainState
from ..tracking.record import Record
from .documents import ScoredSet
from .sets import AnySet, FileSet, Score
from .statistics import DocumentScores, Estimate, differences, estimate, weighted_average


def set_record(
    kind: str,
    state: TrainState,
    entry: AnySet,
    score: Score,
    baseline: Mapping[str, ScoredSet],
    counter: int,
) -> Record:
    """`counter` is the set's count of samples, with those of this score."""
    before = baseline.get(entry.name) if kind == "validation" else None
    same = before.scores if before and before.fingerprint == entry.fingerprint else None
    fields = set_fields(entry, score, same) | {"consumed_samples": counter}
    if (budget := entry.options.max_regression) is not None:
        fields["max_regression"] = budget
    return header(kind, entry.name, state.step, state.consumed_train_samples) | fields


def paired_with(record: Record, scores: DocumentScores, baseline: DocumentScores) -> Record:
    """Returns a set's record with the change that it would have had with `baseline`."""
    paired = differences(scores, baseline)
    return (
        record | _change(estimate(paired) if paired else None) | {"paired_documents": len(paired)}
    )


def header(kind: str, name: str, step: int, train_samples: int) -> Record:
    return {"kind": kind, "step": step, "set": name, "consumed_train_samples": train_samples}


def set_fields(entry: AnySet, score: Score, baseline: DocumentScores | None) -> Record:
    """Returns the result fields of one set's record.

    The loss covers every target that was scored. The standard error, `delta` and bits per byte use
    only the documents that were scored whole.
    """
    whole = estimate(score.whole) or Estimate(math.nan, None, 0)
    loss = Estimate(score.nats / score.targets, whole.stderr, whole.degrees_of_freedom)
    paired = differences(score.whole, baseline) if baseline else None
    text_nats = float(score.text_nats.sum())
    bits = text_nats / math.log(2) / score.utf8_bytes if score.utf8_bytes else None
    rows = entry.rows if isinstance(entry, FileSet) else None
    return {
        **_estimates(loss, estimate(paired) if paired else None),
        "bits_per_byte": bits,
        "documents": score.documents,
        "whole_documents": len(score.whole),
        "paired_documents": len(paired) if paired else 0,
        "tokens": score.targets,
        "samples": score.samples,
        "total_documents": len(rows.corpus) if rows else None,
        "total_samples": len(rows) if rows else None,
        "seconds": score.seconds,
        "fingerprint": entry.fingerprint,
        "tokenizer": rows.corpus.tokenizer.fingerprint[:16] if rows else None,
        **({"aux": score.aux} if score.aux else {}),
    }


def group_fields(members: Sequence[Record], average: str) -> Record:
    weights = [member["tokens"] if average == "micro" else 1 for member in members]
    losses = [Estimate(m["loss"], m["stderr"], m["whole_documents"] - 1) for m in members]
    deltas = [Estimate(m["delta"], m["delta_stderr"], m["paired_documents"] - 1) for m in members]
    all_paired = all(member["delta"] is not None for member in members)
    return {
        "average": average,
        **_estimates(
            weighted_average(losses, weights),
            weighted_average(deltas, weights) if all_paired else None,
        ),
        "documents": sum(member["documents"] for member in members),
        "tokens": sum(member["tokens"] for member in members),
    }


def _estimates(loss: Estimate, delta: Estimate | None) -> dict[str, Any]:
    loss_low, loss_high = loss.interval() or (None, None)
    return {
        "loss": loss.mean,
        "perplexity": math.inf if loss.mean > 709 else math.exp(loss.mean),  # exp would overflow
        "stderr": loss.stderr,
        "loss_low": loss_low,
        "loss_high": loss_high,
        **_change(delta),
    }


def _change(delta: Estimate | None) -> dict[str, Any]:
    delta_low, delta_high = (delta and delta.interval()) or (None, None)
    return {
        "delta": delta and delta.mean,
        "delta_stderr": delta and delta.stderr,
        "delta_low": delta_low,
        "delta_high": delta_high,
    }
