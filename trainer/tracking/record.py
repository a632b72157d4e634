"""`metrics.jsonl`: one JSON object a line, each (kind, step, set) once."""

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
    """Every whole record, in order. Empty if the run has logged nothing."""
    return [record for _, record in read_lines(run_dir)]


def read_lines(run_dir: Path) -> Iterator[tuple[bytes, Record]]:
    path = metrics_path(run_dir)
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):  # torn by a kill, or still being written
                return
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if not isinstance(record, dict) or not {"kind", "step"} <= record.keys():
                raise RunError(f"{path}:{number}: not a metrics record; repair or delete the line")
            yield line, record


def verdict(low: float | None, high: float | None) -> Verdict:
    """What the 95% interval of a change in loss says."""
    if low is None or high is None or not (math.isfinite(low) and math.isfinite(high)):
        return "unclear"
    return "better" if high < 0 else "worse" if low > 0 else "unclear"
