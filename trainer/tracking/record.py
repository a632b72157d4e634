"""Reads `metrics.jsonl`, the file that holds all of a run's metrics.

Each line is a JSON object, called a record. Its `kind` is "train", "validation", "task", "sample",
"group", "test", "blend" or "steering". The file has at most one record for each (kind, step, set).
"""

import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

from ...checkpointing import folders
from ...checkpointing.atomic import naming
from ..errors import RunError
from .record_fields import wrong_field

log = logging.getLogger(__name__)

Record = dict[str, Any]
Verdict = Literal["better", "worse", "unclear"]
SET_KINDS = ("validation", "task")  # a round's score of one set
ROUND_KINDS = (*SET_KINDS, "sample")  # those, and a round's answers to the sample prompts
SCORE_KINDS = (*SET_KINDS, "group", "test")  # the records that give a number on held-out data
RESULT_KINDS = (*SCORE_KINDS, "sample")  # all that scoring a model gives
LONGEST_LINE = 1 << 26  # in bytes
LONG_LOG = 1 << 25  # the bytes beyond which no job waits for all of a log to be read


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
    if path.exists():
        with naming(path), path.open("rb") as file:
            yield from records_from(file, 0)


def records_from(
    file: BinaryIO, offset: int, before: float = math.inf
) -> Iterator[tuple[bytes, Record]]:
    """Yields each record whose line starts from `offset` and before `before`, with that line."""
    for start, end, line in lines_from(file, offset):
        if start >= before:
            return
        if not line.strip():
            continue
        is_ended = line.endswith(b"\n")
        try:
            record = parse_record(line)
        except ValueError as error:
            if not is_ended:  # cut short by a kill, or still being written
                return
            if not (b"\0\0" in line and _is_after_last_save(Path(file.name), end)):
                raise damaged_line(file, start, error) from None
            log.warning("%s: left out, as it has a power cut's zeros", _place(file, start))
        else:
            yield line if is_ended else line + b"\n", record


def _is_after_last_save(path: Path, offset: int) -> bool:
    """A log is synced for each checkpoint, so a power cut can lose only the pages after that."""
    if not (saves := folders.committed(path.parent / "checkpoints")):
        return False
    with path.open("rb") as file:
        for _, _, line in lines_from(file, offset):
            with suppress(ValueError):
                return bool(parse_record(line)["step"] > folders.step_of(saves[0]))
    return True


def lines_from(file: BinaryIO, offset: int) -> Iterator[tuple[int, int, bytes]]:
    """Yields each line's start, end and bytes. A NUL stands in for a line that is too long."""
    file.seek(offset)
    while line := file.readline(LONGEST_LINE):
        start, part = offset, line
        offset += len(line)
        while len(part) == LONGEST_LINE and not part.endswith(b"\n"):
            part = file.readline(LONGEST_LINE)
            offset, line = offset + len(part), b"\0" + part[-1:]
        yield start, offset, line
        if not line.endswith(b"\n"):  # what a writer adds now is the rest of that line
            return


def parse_record(line: bytes, *, needs_details: bool = True) -> Record:
    """Raises `ValueError`, with a few words on what is wrong, unless the line is a record."""
    try:
        record = json.loads(line.decode().removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise ValueError("it is no JSON object")
    if name := wrong_field(record, needs_details=needs_details):
        raise ValueError(f"its `{name}` is {'not valid' if name in record else 'missing'}")
    return record


def damaged_line(file: BinaryIO, offset: int, problem: ValueError) -> RunError:
    place = _place(file, offset)
    return RunError(f"{place}: not a metrics record, as {problem}; repair or delete the line")


def _place(file: BinaryIO, offset: int) -> str:
    before = range(0, offset, 1 << 20)
    blocks = (os.pread(file.fileno(), min(1 << 20, offset - at), at) for at in before)
    number = 1 + sum(block.count(b"\n") for block in blocks)
    return f"{file.name}:{number}"


def append_records(file: BinaryIO, records: Sequence[Record]) -> None:
    """Writes to a file that has no buffer, and so may take only a part at a time."""
    text = "".join(json.dumps(record) + "\n" for record in records).encode()
    while text:
        text = text[file.write(text) :]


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
