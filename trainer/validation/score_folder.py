"""Writes `run_dir/scores/`, where `heldout score` keeps its records and per-document scores.

The scorer adds to it, and a trainer that resumes drops what was made of the weights that it undoes.
Each does so inside `changing`, so that neither acts on what the other is about to change.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ...checkpointing.atomic import replacing
from ..tracking.record import Record, metrics_path, read_lines
from ..tracking.scores import scores_folder
from .documents import DocumentStore

_LONGEST_WAIT_SECONDS = 60


class ScoreFolder:
    def __init__(self, run_dir: Path) -> None:
        self.path = scores_folder(run_dir)
        self.documents = DocumentStore(self.path)

    @contextmanager
    def changing(self) -> Iterator[None]:
        with ExitStack() as stack:
            # A suspended scorer, or a file system without locks, must not stop a trainer.
            with suppress(OSError, NotImplementedError):
                if self.path.is_dir():
                    stack.enter_context(FileLock(self.path / ".changing", _LONGEST_WAIT_SECONDS))
            yield

    def append(self, records: Sequence[Record]) -> None:
        """Call it after storing the documents, since a set with a record is not scored again."""
        with metrics_path(self.path).open("a+b") as file:
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.truncate(sum(len(line) for line, _ in read_lines(self.path)))  # cut by a kill
            file.write("".join(json.dumps(record) + "\n" for record in records).encode())
            file.flush()
            os.fsync(file.fileno())

    def discard_after(self, step: int) -> None:
        if any(record["step"] > step for _, record in read_lines(self.path)):
            self._take_records(self, step)
        self.documents.discard_after(step)

    def copy_from(self, other: "ScoreFolder", last_step: int) -> None:
        if metrics_path(other.path).exists():
            self.documents.copy_from(other.documents, last_step)
            self._take_records(other, last_step)

    def _take_records(self, source: "ScoreFolder", last_step: int) -> None:
        with replacing(metrics_path(self.path)) as file:
            file.writelines(line for line, r in read_lines(source.path) if r["step"] <= last_step)
