"""Gathers where a run stands into one record, from the end of its log and its newest checkpoint."""

import math
import re
import statistics
from datetime import timedelta
from pathlib import Path
from typing import Any

from ...checkpointing import folders
from ...checkpointing.manifest import MANIFEST
from ..errors import RunError
from .latest import last_records, latest_added_scores, latest_scores, scores_at
from .measure import Measure, within_budget
from .record import SCORE_KINDS, SET_KINDS, Record, change
from .status import read_status
from .status_file import RunStatus
from .status_inferred import newest_checkpoint, task_names

_TIMED_RECORDS = 50
_SAMPLE = re.compile(r"samples/\d+")  # has a counter in the state, which stays at 0


def summarise(run_dir: Path) -> Record:
    status = read_status(run_dir)
    if status.state is None:
        raise RunError(_not_a_run(run_dir))
    newest, saved = newest_checkpoint(run_dir)
    # After a kill, any one of the heartbeat, the checkpoint and the log may be the latest.
    logged = (record["step"] for record in last_records(run_dir, 1))
    step = max(status.step or 0, saved.get("step", 0), *logged)
    return {
        "kind": "status",
        "state": status.state,
        "reason": status.reason,
        "step": step,
        "train_iters": status.train_iters,
        "seconds_left": _seconds_left(run_dir, status, step, saved.get("step", 0)),
        "newest_checkpoint": newest and {"step": saved["step"], "path": str(newest)},
        "best_checkpoint": _best(run_dir, saved),
        "sets": _sets(run_dir, status, saved),
    }


def _not_a_run(path: Path) -> str:
    if not path.is_dir():
        return f"{path}: {'not a' if path.exists() else 'no such'} folder; give a run's run_dir"
    if (path / MANIFEST).exists():
        return f"{path} is one checkpoint; give its run's folder"
    return f"{path}: no run has begun here (no status.json, metrics.jsonl or checkpoint)"


def _seconds_left(run_dir: Path, status: RunStatus, step: int, saved_step: int) -> float | None:
    """Estimates the time to the last step. For a run that is not alive, from its resume."""
    if status.state == "finished":
        return 0.0
    if status.train_iters is None:
        return None
    records = last_records(run_dir, _TIMED_RECORDS, "train")
    timed = [r for r in records if r.get("tokens") and (r.get("tokens_per_second") or 0) > 0]
    if not timed:
        return None
    # The median leaves out a step that compiled. The throughput leaves out validation and saving.
    seconds = statistics.median(r["tokens"] / r["tokens_per_second"] for r in timed)
    shares = timed[0].get("time_share", {})
    training_share = 1 - shares.get("validation", 0) - shares.get("saving", 0)
    steps = status.train_iters - (step if status.state == "alive" else saved_step)
    left = max(steps, 0) * seconds / training_share if training_share > 0 else math.nan
    return round(float(left), 1) if left < timedelta.max.total_seconds() else None


def _best(run_dir: Path, saved: dict[str, Any]) -> dict[str, Any] | None:
    if not (best := saved.get("best")):
        return None
    folder = folders.step_folder(run_dir / "checkpoints", best["step"])
    path = str(folder) if folder.is_dir() else None
    chosen = {"step": best["step"], "path": path, "set": best["name"]}
    if best.get("metric"):  # the state's `loss` is then only what `keep_best` ranks by
        return chosen | {"loss": None, "metric": best["metric"], "value": best.get("value")}
    return chosen | {"loss": best["loss"]}


def _sets(run_dir: Path, status: RunStatus, saved: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the latest score of each set and group, and then the sets that have none yet."""
    if status.scored_at is None:
        counters = saved.get("consumed_valid_samples_per_set", {})
        names = [name for name in counters if counters[name] or not _SAMPLE.fullmatch(name)]
        trained = latest_scores(run_dir, [name for name in names if counters[name]])
    else:
        names = list(status.scored_at)
        trained = scores_at(run_dir, status.scored_at, status.step or 0)
        trained = [r for r in trained if r["set"] in status.scored_at or r["kind"] == "test"]

    latest = {(record["kind"], record["set"]): record for record in trained}
    for record in latest_added_scores(run_dir):
        key = record["kind"], record["set"]
        if key not in latest or record["step"] > latest[key]["step"]:
            latest[key] = record
    latest = {key: record for key, record in latest.items() if record["kind"] in SCORE_KINDS}

    scored = {name for kind, name in latest if kind != "test"}
    split = {name[:at] for name in scored for at, char in enumerate(name) if char == "/"}
    waiting = [name for name in names if name not in scored]
    waiting += [name for name in status.deferred if name not in scored and name not in split]
    place = {name: index for index, name in enumerate(names)}
    records = sorted(latest.values(), key=lambda record: place.get(record["set"], len(place)))
    tasks = tuple(f"{name}/" for name in task_names(run_dir)) if waiting else ()
    for name in waiting:
        kind = "task" if f"{name}/".startswith(tasks) else "validation"
        records.append({"kind": kind, "set": name, "step": None})
    return [_against_budget(record, status) for record in records]


def _against_budget(record: Record, status: RunStatus) -> dict[str, Any]:
    name = record["set"]
    # The recipe's budget comes first, as a resume may have changed it since the record was logged.
    logged = None if name in (status.scored_at or ()) else record.get("max_regression")
    budget = status.budgets.get(name, logged) if record["kind"] in SET_KINDS else None
    changed, measure = change(record) is not None, Measure.of(record)
    return {
        **{field: record.get(field) for field in ("kind", "set", "step", "loss", measure.field)},
        **measure.labels(),
        **({"note": record["note"]} if record.get("note") else {}),
        **{f: record.get(f) if changed else None for f in ("delta", "delta_low", "delta_high")},
        "max_regression": budget,
        "within_budget": within_budget(record | {"max_regression": budget}),
        "deferred": any(name == d or name.startswith(f"{d}/") for d in status.deferred),
    }
