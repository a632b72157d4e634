"""Finds an undamaged ("whole") checkpoint and reads it. Nothing here changes a file."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import ValidationError
from torch import Tensor
from torch.distributed import ProcessGroup

from . import folders, tagged
from .errors import CheckpointError, broken_link
from .hold import Hold
from .index import DTYPES, Index
from .index_file import INDEX, check_index, parse_index
from .manifest import MANIFEST, Damage, Digest, Manifest, read_manifest, verify
from .rank_group import RankGroup
from .shards import read_into

logger = logging.getLogger(__name__)
T = TypeVar("T")

STATE = "state.json"
_TRIES, _PAUSE_SECONDS = 20, 0.05
_LONGEST_REASON = 300


def rank_state_file(rank: int) -> str:
    return f"rank-{rank:05d}.json"


class Checkpoint:
    """A verified checkpoint, as `open_checkpoint` and `CheckpointStore.newest` return it.

    A live run does not prune it until `release` is called or the object is dropped.
    """

    def __init__(self, path: Path, manifest: Manifest, hold: Hold) -> None:
        self.path = path
        self.release = hold.release
        self.step = manifest.step
        self._files = manifest.files
        self.state: dict[str, Any] = self.read(STATE, self._parse_state)
        self._index = self.read(INDEX, self._parse_index)

    @property
    def digest(self) -> str:
        """A hash of the content of all its files."""
        return self._digest_of(self._files)

    @property
    def tensor_digest(self) -> str:
        """A hash of its tensors alone, which outlasts another save of the same step."""
        return self._digest_of(_tensor_files(self._files))

    @property
    def run_dir(self) -> Path | None:
        """The run folder that holds it, or None if it has been taken out of one."""
        for path in (self.path, self.path.resolve()):
            if path.parent.name == "checkpoints":
                return path.parent.parent
        return None

    def is_current(self) -> bool:
        """Returns whether its folder still has these tensors. A resume may have saved others."""
        now = read_manifest(self.path)
        return isinstance(now, Manifest) and _tensor_files(now.files) == _tensor_files(self._files)

    def rank_state(self, rank: int) -> Any:
        """Returns the state that `rank` saved for itself, or None. Its tensors are on the CPU."""
        name = rank_state_file(rank)
        return self.read(name, tagged.loads) if name in self._files else None

    def shapes(self) -> dict[str, tuple[torch.Size, torch.dtype]]:
        return {key: (torch.Size(e.shape), DTYPES[e.dtype]) for key, e in self._index.items()}

    def load(self, tensors: Mapping[str, Tensor], group: ProcessGroup | None) -> None:
        """Fills `tensors` in place, whatever layout and dtype they were saved with.

        Every rank of `group` must call this.
        """

        def read() -> None:
            try:
                read_into(tensors, self.path, self._index)
            finally:
                if not self.is_current():
                    raise CheckpointError("it was removed or replaced while it was open")

        RankGroup(group, f"cannot load {self.path}").each(read)

    def read(self, name: str, parse: Callable[[bytes], T]) -> T:
        """Parses one of its verified files. Whatever `parse` raises becomes an error naming it."""
        if name not in self._files:
            raise CheckpointError(f"{self.path / name} is not in the checkpoint's manifest")
        try:
            return parse((self.path / name).read_bytes())
        except Exception as error:  # numpy alone raises five kinds at a malformed header
            raise CheckpointError(f"{self.path / name} is unreadable: {_reason(error)}") from error

    def _digest_of(self, names: Iterable[str]) -> str:
        checksums = "".join(self._files[name].sha256 for name in sorted(names))
        return hashlib.sha256(checksums.encode()).hexdigest()

    def _parse_state(self, text: bytes) -> dict[str, Any]:
        if not isinstance(state := json.loads(text), dict):
            raise ValueError("it is not a JSON object")
        if state.get("step", self.step) != self.step:
            raise ValueError(f"it is not of step {self.step}, as {MANIFEST} is")
        return state

    def _parse_index(self, text: bytes) -> Index:
        index = parse_index(text)
        check_index(index, {name: digest.size for name, digest in self._files.items()})
        return index


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        text = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
    else:
        text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text.partition("\n")[0][:_LONGEST_REASON] or type(error).__name__


def _tensor_files(files: Mapping[str, Digest]) -> dict[str, Digest]:
    return {name: digest for name, digest in files.items() if name.endswith(".safetensors")}


def open_checkpoint(path: Path, group: ProcessGroup | None = None) -> Checkpoint:
    """Verifies and opens the checkpoint at `path`. Every rank of `group` must call this.

    If `path` is a run's folder or its checkpoints folder, the newest undamaged checkpoint is used.
    """
    ranks = RankGroup(group, f"cannot open {path}")
    checkpoint, skipped = first_intact(lambda: _candidates(path), ranks)
    for folder, reason in skipped.items():
        logger.warning("%s is damaged: %s. Using %s.", folder, reason, checkpoint.path.name)
    return checkpoint


def first_intact(
    candidates: Callable[[], list[Path]], ranks: RankGroup
) -> tuple[Checkpoint, dict[Path, str]]:
    """Returns the first undamaged candidate, and what is wrong with each one before it.

    The candidates are listed again if a live run prunes one before it can be held.
    """
    skipped: dict[Path, str] = {}
    tries_left = _TRIES
    while folder := next((f for f in ranks.first(candidates) if f not in skipped), None):
        hold = Hold(folder)
        if tries_left and _is_too_late(hold, ranks):
            tries_left -= 1
            time.sleep(_PAUSE_SECONDS)
            continue
        verdict = folders.check_name(folder, verify(folder, ranks))
        if not isinstance(verdict, Damage):
            return _open(folder, verdict, hold, ranks), skipped
        skipped[folder] = verdict.reason
    reasons = "; ".join(f"{folder.name}: {reason}" for folder, reason in skipped.items())
    raise CheckpointError(f"{ranks.failure}: {none_whole(reasons)}")


def _is_too_late(hold: Hold, ranks: RankGroup) -> bool:
    return any(ranks.each(lambda: hold.too_late))


def none_whole(reasons: str) -> str:
    return f"no checkpoint is whole ({reasons}); restore one from a copy, or use another folder"


def _open(folder: Path, manifest: Manifest, hold: Hold, ranks: RankGroup) -> Checkpoint:
    opened = []
    ranks.each(lambda: opened.append(Checkpoint(folder, manifest, hold)))
    return opened[0]


def _candidates(path: Path) -> list[Path]:
    if link := broken_link(path):
        raise CheckpointError(link)
    if not path.is_dir():
        kept = folders.committed(path.parent) if path.parent.name == "checkpoints" else []
        others = f"; the run has {', '.join(p.name for p in kept[:20])}" if kept else ""
        raise CheckpointError(f"there is no such folder{others}")
    if found := folders.committed(path / "checkpoints") or folders.committed(path):
        return found
    if any((path / name).exists() for name in (MANIFEST, STATE, INDEX)):
        return [path]
    raise CheckpointError("it holds no checkpoint; give a run_dir or one of its step folders")
