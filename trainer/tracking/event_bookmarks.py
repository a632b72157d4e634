"""Remembers how much of a TensorBoard event file mirrors how much of the log.

With that, a resume need not write the events of a million records again.
"""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from ...checkpointing.atomic import replacing
from .mirror import MirrorSpec
from .record import metrics_path
from .scores import scores_folder
from .tracker import LogPosition, event_files, folder

_SPACING_BYTES = 1 << 17  # of the log; about what a resume mirrors again


class EventBookmarks(BaseModel):
    file: str = ""  # the event file's name
    marks: list[tuple[LogPosition, int]] = []  # each with the event file's size
    # For the layout of the charts, which the records that are skipped would have given.
    limits: dict[str, str] = {}  # the field of each budget, by its set's key prefix
    metrics: dict[str, set[str]] = {}  # the key prefixes of the tasks, by metric

    @classmethod
    def to_continue(cls, spec: MirrorSpec) -> Self:
        """Returns the bookmarks that still hold, which may be none."""
        # `heldout sync` repairs the file, and a scorer's records may belong anywhere in it.
        if spec.task != "follow" or metrics_path(scores_folder(spec.run_dir)).exists():
            return cls()
        try:
            saved = cls.model_validate_json(_path(spec).read_bytes())
            [events] = event_files(spec.run_dir)
        except (FileNotFoundError, ValueError):
            return cls()
        status = events.stat()
        if events.name != saved.file or status.st_nlink > 1:
            return cls()
        with metrics_path(spec.run_dir).open("rb") as log:
            while saved.marks:
                position, size = saved.last()
                is_same = LogPosition.at(log, position.offset).digest == position.digest
                if is_same and position.offset <= spec.earlier_bytes and size <= status.st_size:
                    return saved
                saved.marks.pop()
        return cls()

    def last(self) -> tuple[LogPosition, int]:
        return self.marks[-1] if self.marks else (LogPosition(), 0)

    def is_due(self, position: LogPosition) -> bool:
        return position.offset >= self.last()[0].offset + _SPACING_BYTES

    def save(self, spec: MirrorSpec, events: Path) -> None:
        """Stores nothing once a scorer's records are mixed in, as those may be removed later."""
        self.file = events.name
        if self.marks and not metrics_path(scores_folder(spec.run_dir)).exists():
            with replacing(_path(spec)) as file:
                file.write(self.model_dump_json().encode())


def _path(spec: MirrorSpec) -> Path:
    return folder(spec) / "tensorboard.json"
