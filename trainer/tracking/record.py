"""Reads `metrics.jsonl`, the file that holds all of a run's metrics.

Each line is a JSON object, called a record. Its `kind` is "train", "validation", "task", "sample",
"group", "test", "blend" or "steering". The file has at most one record for each (kind, step, set).
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from ..errors import RunError

Record = dict[str, Any]
Verdict = Literal["better", "worse", "unclear"]
SET_KINDS = ("validation", "task")  # a round's score of one set
ROUND_KINDS = (*SET_KINDS, "sample")  # those, and a round's answers to the sample prompts
SCORE_KINDS = (*SET_KINDS, "group", "test")  # the records that give a number on held-out data
RESULT_KINDS = (*SCORE_KINDS, "sample")  # all that scoring a model gives


def metrics_path(run_dir: Path) -> Path:
    return run_dir / "metrics.jsonl"


def require_metrics(run_dir: Path) -> None:
    if not metrics_path(run_dir).exists():
        raise RunError(f"{run_dir}: no metrics.jsonl; is this a run_dir?")


def read_records(run_dir: Path) -> list[Record]:
    """Returns every complete record in order, or an empty list if the run has logged nothing."""
    return [record for _, record in read_lines(run_dir)]


def read_lines(run_dir: Path) -> Iterator[tuple[bytes, Record]]:
    path = metrics_path(run_dir)
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):  # cut short by a kill, or still being written
                return
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if not isinstance(record, dict) or not {"kind", "step"} <= record.keys():
                raise RunError(f"{path}:{number}: not a metrics record; repair or delete the line")
            yield line, record


def source_shares(record: Record) -> dict[str, float]:
    """Returns each source's share of the blend, or nothing if the record does not give them."""
    if record["kind"] == "blend":
        return dict(record["weights"])
    sources = record.get("sources", {})
    return {name: entry["weight"] for name, entry in sources.items() if "weight" in entry}


def change(record: Record) -> float | None:
    """Returns the change from the baseline, or None if there is none or this is the baseline."""
    delta: float | None = record.get("delta")
    return None if record["step"] == 0 and delta == 0 else delta
