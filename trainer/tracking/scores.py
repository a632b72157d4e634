"""Reads the records that `heldout score` adds to a run, and merges them with the trainer's.

The scorer may work beside a live trainer, so it has a folder of its own, `run_dir/scores/`. That is
laid out like the run's: records in `metrics.jsonl`, and per-document scores in `documents/`.
"""

from collections.abc import Iterable
from pathlib import Path

from .record import RESULT_KINDS, Record, read_records
from .thinning import read_thinned

Key = tuple[str, int, str | None]  # a record's kind, step and set


def scores_folder(run_dir: Path) -> Path:
    return run_dir / "scores"


def key_of(record: Record) -> Key:
    return record["kind"], record["step"], record.get("set")


def read_scores(run_dir: Path) -> list[Record]:
    """Returns the scorer's records that still hold, in order of step.

    A later record replaces an earlier one of the same step and set. Once a set is scored on other
    contents, all its earlier records are left out.
    """
    records = [r for r in read_records(scores_folder(run_dir)) if r["kind"] in RESULT_KINDS]
    contents = {(r["kind"], r["set"]): r.get("fingerprint") for r in records}
    latest = {key_of(record): record for record in records}.values()
    return _by_step(r for r in latest if r.get("fingerprint") == contents[r["kind"], r["set"]])


def read_history(run_dir: Path, *, thinned: bool = False) -> list[Record]:
    """Returns the trainer's records and the scorer's. Where both have one, the trainer's holds."""
    scores, trained = read_scores(run_dir), (read_thinned if thinned else read_records)(run_dir)
    if not scores:
        return trained
    known = set(map(key_of, trained))
    return _by_step([*trained, *(record for record in scores if key_of(record) not in known)])


def _by_step(records: Iterable[Record]) -> list[Record]:
    return sorted(records, key=lambda record: record["step"])
