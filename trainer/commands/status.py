"""`heldout status`: say where a run stands, whether or not its trainer is running.

It must answer in under a second, so it imports neither torch nor SciPy, and lays out its table by
hand: rich takes most of that time over hundreds of rows.
"""

import json
import math
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from ..errors import listed
from ..tracking.cells import change_with_margin, noted_sets, number, printable
from ..tracking.record import SET_KINDS, Record
from ..tracking.summary import summarise

_LABEL_WIDTH = 8


def status(run_dir: Path, as_json: bool) -> None:
    summary = summarise(run_dir.expanduser())
    if as_json:
        print(json.dumps(summary))
        return
    for label, text in _facts(summary).items():
        lines = map(printable, text.split("\n"))
        print(label.ljust(_LABEL_WIDTH) + ("\n" + " " * _LABEL_WIDTH).join(lines))
    if summary["sets"]:
        print("", *_table(summary["sets"]), sep="\n")
    for note in noted_sets(summary["sets"]):
        print(note)


def _facts(summary: Record) -> dict[str, str]:
    state, total, left = summary["state"], summary["train_iters"], summary["seconds_left"]
    facts = {
        "state": f"{state}: {summary['reason']}" if summary["reason"] else state,
        "step": f"{summary['step']:,}" + (f" of {total:,}" if total else ""),
        "newest": "no checkpoint",
    }
    if left:
        facts["step"] += f", about {timedelta(seconds=math.ceil(left))} left"
        facts["step"] += "" if state == "alive" else " once resumed"
    if newest := summary["newest_checkpoint"]:
        facts["newest"] = newest["path"]
    if best := summary["best_checkpoint"]:
        folder = best["path"] or f"step {best['step']:,}, whose checkpoint is gone"
        score = number(best.get("value", best["loss"]), ".4f")
        facts["best"] = f"{folder} ({best['set']}: {score})"
    if checked := [entry for entry in summary["sets"] if entry["within_budget"] is not None]:
        over = [printable(entry["set"]) for entry in checked if not entry["within_budget"]]
        facts["budgets"] = f"{len(over)} of {len(checked)} over"
        facts["budgets"] += f": {listed(over, 5)}" if over else ""
    return facts


def _table(sets: list[dict[str, Any]]) -> list[str]:
    columns = {
        "set": [_name(entry) for entry in sets],
        "step": [number(entry["step"], ",") for entry in sets],
        "loss": [number(entry["loss"], ".4f") for entry in sets],
        "value": [number(entry.get("value"), ".4f") for entry in sets],
        "change ± 95%": [change_with_margin(entry) for entry in sets],
        "budget": [_budget(entry) for entry in sets],
    }
    padded = []
    for header, cells in columns.items():
        if header == "set" or set(cells) != {"-"}:
            width = max(map(cell_len, [header, *cells]))
            gaps = [(cell, " " * (width - cell_len(cell))) for cell in [header, *cells]]
            is_text = header in ("set", "budget")
            padded.append([cell + gap if is_text else gap + cell for cell, gap in gaps])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _name(entry: dict[str, Any]) -> str:
    notes = [] if entry["kind"] in SET_KINDS else [entry["kind"]]
    notes += ["deferred"] * entry["deferred"] + ["no score yet"] * (entry["step"] is None)
    return printable(entry["set"]) + (f" ({', '.join(notes)})" if notes else "")


def _budget(entry: dict[str, Any]) -> str:
    standing = {True: " within", False: " over", None: ""}[entry["within_budget"]]
    return number(entry["max_regression"], "g") + standing
