"""Writes `run_dir/scores/`, where `heldout score` keeps its records and per-document scores.

The scorer adds to it, and a trainer that resumes drops what was made of the weights that it undoes.
Each does so inside `changing`, so that neither acts on what the other is about to change.
"""

import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ...checkpointing.atomic import replacing
from ..tracking.record import ROUND_KINDS, Record, metrics_path, read_lines
from ..tracking.scores import scores_folder
from .documents import DocumentStore

_LONGEST_WAIT_SECONDS = 60

log = logging.getLogger(__name__)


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
        self._discard(lambda record: record["step"] > step)
        self.documents.discard_after(step)

    def make_way_for(self, fingerprints: Mapping[str, str]) -> None:
        """Drops the records of other contents than the trainer now scores under the same names."""

        def is_other(record: Record) -> bool:
            now = fingerprints.get(record["set"]) if record["kind"] in ROUND_KINDS else None
            return now not in (None, record["fingerprint"])

        if names := dict.fromkeys(record["set"] for record in self._discard(is_other)):
            log.warning(
                "%s: `heldout score` scored other contents under this name, so its scores are "
                "dropped; run it again to score the new ones",
                ", ".join(names),
            )

    def copy_from(self, other: "ScoreFolder", last_step: int) -> None:
        if metrics_path(other.path).exists():
            # Read first, so that a live scorer adds no record whose documents are not copied.
            lines = [line for line, record in read_lines(other.path) if record["step"] <= last_step]
            self.documents.copy_from(other.documents, last_step)
            self._rewrite(lines)

    def _discard(self, is_void: Callable[[Record], bool]) -> list[Record]:
        lines = list(read_lines(self.path))
        if void := [record for _, record in lines if is_void(record)]:
            self._rewrite([line for line, record in lines if not is_void(record)])
        return void

    def _rewrite(self, lines: Sequence[bytes]) -> None:
        with replacing(metrics_path(self.path)) as file:
            file.writelines(lines)
