"""Writes `run_dir/scores/`, where `heldout score` keeps its records and per-document scores.

The scorer adds to it, and a trainer that resumes sets aside what was made of the weights that it
undoes. Each does so inside `changing`, so that neither acts on what the other is about to change.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ...checkpointing.atomic import naming, replacing
from ..tracking.log_search import SET, blocks_backwards, size_of, step_in
from ..tracking.record import (
    ROUND_KINDS,
    Record,
    append_records,
    lines_from,
    metrics_path,
    read_lines,
    records_from,
)
from ..tracking.scores import scores_folder
from ..tracking.set_aside import SetAside
from ..tracking.tail import make_own, open_to_append
from .documents import DocumentStore, ScoredSet

_LONGEST_WAIT_SECONDS = 60
_FINGERPRINT = re.compile(rb'"fingerprint": ?"(\w*)"')


class ScoreFolder:
    def __init__(self, run_dir: Path) -> None:
        self.path = scores_folder(run_dir)
        self.documents = DocumentStore(self.path)
        self._outdated = SetAside(run_dir, "The document scores of a set's earlier contents are")

    @contextmanager
    def changing(self) -> Iterator[None]:
        with ExitStack() as stack:
            # A suspended scorer, or a file system without locks, must not stop a trainer.
            with suppress(OSError, NotImplementedError):
                if self.path.is_dir():
                    stack.enter_context(FileLock(self.path / ".changing", _LONGEST_WAIT_SECONDS))
            yield

    def add_documents(self, kind: str, step: int, sets: Sequence[ScoredSet]) -> None:
        """Sets a round's file aside first, if it has other contents under one of these names."""
        earlier = self.documents.read(kind, step)
        if any(earlier.get(new.name, new).fingerprint != new.fingerprint for new in sets):
            self._outdated.copy(self.documents.path(kind, step))
        self.documents.add(kind, step, sets)

    def append(self, records: Sequence[Record]) -> None:
        """Call it after storing the documents, since a set with a record is not scored again."""
        path = metrics_path(self.path)
        with naming(path):
            self._drop_torn_line(path)
            with open_to_append(path) as file:
                append_records(file, records)
                os.fsync(file.fileno())

    def _drop_torn_line(self, path: Path) -> None:
        make_own(path)
        with path.open("a+b") as file:
            offset, block = next(blocks_backwards(file, 0, size_of(file)), (0, b""))
            start = offset + block.rfind(b"\n") + 1
            if start == size_of(file) or any(records_from(file, start)):
                return
            reason = f"The last line of {path} is not a whole record, so it is"
            file.seek(start)
            SetAside(self.path.parent, reason).keep(path, iter(lambda: file.read(1 << 20), b""))
            file.truncate(start)

    def files(self) -> list[Path]:
        """Returns all that the scorer has stored. Its locks are left out."""
        return [metrics_path(self.path), *self.documents.files()]

    def discard_after(self, step: int, aside: SetAside) -> None:
        if self._any_line(lambda line: (step_in(line) or 0) > step):
            self._discard(lambda record: record["step"] > step, aside)
        aside.move(self.documents.rounds(step + 1))

    def make_way_for(self, fingerprints: Mapping[str, str]) -> None:
        """Drops the records of other contents than the trainer now scores under the same names."""
        spelt = {json.dumps(name).encode(): now.encode() for name, now in fingerprints.items()}

        def may_be_other(line: bytes) -> bool:
            now = spelt.get(name[1]) if (name := SET.search(line)) else None
            return now is not None and now not in _FINGERPRINT.findall(line)

        def is_other(record: Record) -> bool:
            now = fingerprints.get(record["set"]) if record["kind"] in ROUND_KINDS else None
            return now not in (None, record.get("fingerprint"))

        if not self._any_line(may_be_other):
            return
        others = [record for _, record in read_lines(self.path) if is_other(record)]
        reason = (
            f"{', '.join(dict.fromkeys(record['set'] for record in others))}: `heldout score` "
            "scored other contents under this name; run it again to score the new ones. The old "
            "scores are"
        )
        aside, steps = SetAside(self.path.parent, reason), {record["step"] for record in others}
        for path in self.documents.rounds():  # which scoring the new contents would overwrite
            if int(path.stem.rpartition("-")[2]) in steps:
                aside.copy(path)
        self._discard(is_other, aside)

    def copy_from(self, other: "ScoreFolder", last_step: int) -> None:
        if metrics_path(other.path).exists():
            # Read first, so that a live scorer adds no record whose documents are not copied.
            lines = [line for line, record in read_lines(other.path) if record["step"] <= last_step]
            self.documents.copy_from(other.documents, last_step)
            self._rewrite(lines)

    def _any_line(self, is_wanted: Callable[[bytes], bool]) -> bool:
        """Searches the log without parsing it, since as a rule a resume has nothing to drop."""
        if not (path := metrics_path(self.path)).exists():
            return False
        with naming(path), path.open("rb") as file:
            return any(is_wanted(line) for _, _, line in lines_from(file, 0))

    def _discard(self, is_void: Callable[[Record], bool], aside: SetAside) -> None:
        lines = [(line, is_void(record)) for line, record in read_lines(self.path)]
        if void := [line for line, goes in lines if goes]:
            aside.keep(metrics_path(self.path), void)
            self._rewrite([line for line, goes in lines if not goes])

    def _rewrite(self, lines: Sequence[bytes]) -> None:
        with replacing(metrics_path(self.path)) as file:
            file.writelines(lines)
