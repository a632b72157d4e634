"""Works out the status of a run that has no `status.json`, as earlier releases wrote none."""

import json
import re
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from ...checkpointing import folders
from ...checkpointing.atomic import naming
from .latest import last_records
from .record import metrics_path
from .status_file import Count, RunState, RunStatus

KILLED = "the trainer was killed, as by SIGKILL or for lack of memory, or its machine went down"
_QUIET_SECONDS = 1800.0  # a log is written far less regularly than a heartbeat


class _Lowest(BaseModel, strict=True):
    name: str
    step: Count
    loss: float
    metric: str | None = None
    value: float | None = None
    rounds_since: Count = 0


class _Progress(BaseModel, strict=True):
    """The parts of a `state.json` that a status rests on. No checksum has vouched for them."""

    step: Count
    consumed_valid_samples_per_set: dict[str, Count] = {}
    set_fingerprints: dict[str, str] = {}
    regressions: dict[str, float] = {}
    best: _Lowest | None = None
    plateau: _Lowest | None = None


def infer_status(run_dir: Path, trainer: str | None, locks_work: bool) -> RunStatus:
    """Works out a run's status from its lock file, log and newest checkpoint.

    `trainer` describes the job that holds the run's lock, if one is known to.
    """
    if trainer is not None:
        reason = None if metrics_path(run_dir).exists() else "starting"
        return _with_progress(run_dir).changed("alive", reason)
    left_behind = _text(run_dir / ".lock")  # a job that ends by itself empties this file
    status = _with_progress(run_dir)
    if status.state != "finished" and (holder := re.match(r"process \d+ on (\S+)", left_behind)):
        if locks_work and holder[1] == socket.gethostname():
            return status if ", for " in left_behind else status.changed("failed", KILLED)
        written = [path for path in (run_dir / ".lock", metrics_path(run_dir)) if path.exists()]
        if time.time() - max(path.stat().st_mtime for path in written) < _QUIET_SECONDS:
            return status.changed("alive", f"its files were recently written from {holder[1]}")
        return status.changed("failed", f"its log has stopped growing, so probably {KILLED}")
    return status


def stopped_status(run_dir: Path) -> RunStatus:
    """Returns the status of a run that no trainer is working on."""
    return RunStatus.read(run_dir) or _with_progress(run_dir)


def newest_checkpoint(run_dir: Path) -> tuple[Path | None, dict[str, Any]]:
    """Returns the newest checkpoint whose state can be read, and that state. Verifies nothing."""
    for folder in folders.committed(run_dir / "checkpoints"):
        with suppress(ValidationError):
            state = _json(folder / "state.json")
            if _Progress.model_validate(state).step == folders.step_of(folder):
                return folder, state
    return None, {}


def task_names(run_dir: Path) -> list[str]:
    """Returns the keys of `validation.tasks` in the run's stored recipe."""
    section = re.search(r"(?m)^  tasks:\n((?: {4}.*\n|\n)+)", _text(run_dir / "recipe.yaml"))
    tasks = _yaml(section[1]) if section else None
    return [str(name) for name in tasks] if isinstance(tasks, dict) else []


def _with_progress(run_dir: Path) -> RunStatus:
    """Compares the log, the newest checkpoint and the recipe, supposing that no job is running."""
    folder, saved = newest_checkpoint(run_dir)
    if folder is None and not metrics_path(run_dir).is_file():
        return RunStatus()
    stored = _text(run_dir / "recipe.yaml")
    recipe = _sections(stored)
    validation = recipe.get("validation", {})
    # Where the recipe gives epochs or tokens, only a checkpoint has the number of steps.
    length = recipe.get("training", {}).get("train_iters")
    length = length or (_json(folder / "run.json").get("train_iters") if folder else None)
    length = length if type(length) is int and 0 < length < 10**30 else None
    step = max([saved.get("step", 0), *(record["step"] for record in last_records(run_dir, 1))])

    state: RunState
    budgets = _budgets(stored, saved.get("set_fingerprints", ()))
    rule = _rule_that_stopped(saved, validation, budgets)
    complete = saved.get("round_finished") or not saved.get("set_fingerprints")
    at_the_end = (step == length or saved.get("data_ended")) and complete
    if validation.get("skip_train"):
        state, reason = "finished", "validation.skip_train"
    elif step != saved.get("step"):
        state, reason = "failed", "it ended without saving its last step, and recorded no reason"
    elif (rule or at_the_end) and (saved.get("tested") or not validation.get("test")):
        state, reason = "finished", rule or "it reached its last step"
    else:
        state, reason = "paused", "it stopped at a checkpoint, and recorded no reason"
    return RunStatus(state=state, reason=reason, step=step, train_iters=length, budgets=budgets)


def _budgets(recipe: str, names: Iterable[str]) -> dict[str, float]:
    """Returns the budget of each set in the recipe, and of those of `names` that were split off."""
    budgets: dict[str, float] = {}
    for key, options in re.findall(r"(?m)^ {4}(\S.*):\n((?: {6}.*\n)+)", recipe):
        if most := re.search(r"(?m)^ {6}max_regression: (\d[\d.e+-]*)$", options):
            name = _yaml(key) if key[0] in "'\"" else key
            parts = (part for part in names if part.startswith(f"{name}/"))
            is_split = re.search(r"(?m)^ {6}split_by: \S", options)
            budgets |= dict.fromkeys(parts if is_split else [name], float(most[1]))
    return budgets


def _rule_that_stopped(
    saved: dict[str, Any], validation: dict[str, Any], budgets: dict[str, float]
) -> str | None:
    stopping, plateau = validation.get("early_stopping"), saved.get("plateau")
    if stopping and plateau and plateau.get("rounds_since", 0) >= stopping["patience"]:
        return f"{plateau['name']} has not improved since step {plateau['step']}"
    for name, most in budgets.items() if validation.get("stop_on_regression") else ():
        if not saved.get("regressions", {}).get(name, 0) <= most:
            return f"{name} is past its max_regression"
    return None


def _sections(recipe: str) -> dict[str, Any]:
    """Parses a stored recipe without its sets, as hundreds would take the parser over a second."""
    values = _yaml(re.sub(r"(?m)^  sets:\n(?: {4}.*\n)+", "", recipe))
    sections = values.items() if isinstance(values, dict) else ()
    return {name: section for name, section in sections if isinstance(section, dict)}


def _yaml(text: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError:
        return None


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(_text(path)))
    except (ValueError, TypeError, RecursionError):
        return {}


def _text(path: Path) -> str:
    try:
        with naming(path):
            return path.read_text(encoding="utf-8-sig", errors="replace")
    except (FileNotFoundError, NotADirectoryError):  # a live trainer may just have pruned it
        return ""
