"""Reads `metrics.jsonl`, the file that holds all of a run's metrics.

Each line is a JSON object, called a record. Its `kind` is "train", "validation", "group" or "test".
The file has at most one record for each (kind, step, set).
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from ..errors import RunError

Record = dict[str, Any]
Verdict = Literal["better", "worse", "unclear"]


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


def verdict(low: float | None, high: float | None) -> Verdict:
    """Judges a change in loss by whether its 95% interval lies wholly below or above zero."""
    if low is None or high is None or not (math.isfinite(low) and math.isfinite(high)):
        return "unclear"
    return "better" if high < 0 else "worse" if low > 0 else "unclear"
