"""Saves a run's checkpoints atomically, and finds the one to resume from.

Every rank writes its files into a `.partial` folder. Rank 0 then adds the manifest and commits the
checkpoint by renaming the folder, so a crash never leaves a half-written one in use. A background
save first copies the tensors to host memory, and a thread writes them while training goes on.
"""

import json
import logging
import shutil
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from . import folders, tagged
from .atomic import naming
from .checkpoint import STATE, Checkpoint, first_intact, none_whole, rank_state_file
from .errors import CheckpointError
from .index import LocalBlock, local_blocks, shard_file
from .index_file import INDEX, dump_index
from .manifest import Digest, Manifest, read_digest, sync, write_file, write_manifest
from .rank_group import RankGroup
from .save_plan import Inventory, inventory, plan_save
from .shards import local_part, serialize
from .staging import HOST, Staging, copy_to_host

logger = logging.getLogger(__name__)


@dataclass
class _Save:
    """One rank's part of one checkpoint."""

    step: int
    protect: frozenset[int]
    write_extra: Callable[[Path], None] | None
    shards: dict[str, Tensor] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)  # by file name


class CheckpointStore:
    """Saves and finds the checkpoints in the folder `root`.

    Every rank must call `newest`, `save` and `wait` together. `group` must be a gloo group that
    nothing else uses, because a background save runs collectives on it from another thread.
    """

    def __init__(
        self,
        root: Path,
        group: ProcessGroup | None,
        *,
        keep_last: int | None,
        background: bool,
        device: Staging = HOST,
    ) -> None:
        self.root = root
        self._group = group
        self._keep_last = keep_last
        self._device = device
        self._writer = ThreadPoolExecutor(1, "checkpoint") if background else None
        self._pending: Future[None] | None = None
        self._buffers: dict[str, Tensor] = {}
        self._local_blocks: dict[str, LocalBlock] | None = None
        self._keys_to_write: list[str] = []
        self._index_text = b""  # only on rank 0

    def newest(self) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint, or None if none was ever committed.

        This also cleans up after a killed job, and sets aside any newer, damaged checkpoints. If
        every checkpoint is damaged, it raises.
        """
        self.wait()
        ranks = RankGroup(self._group, f"cannot resume from {self.root}")
        candidates = ranks.first(self._recover)
        if not candidates:
            return None
        # This raises before anything is renamed, so a rerun stops in the same way.
        checkpoint, skipped = first_intact(lambda: candidates, ranks)
        checkpoint.release()  # only this store prunes it, and not before the next save
        ranks.first(lambda: _set_aside(skipped, checkpoint))
        return checkpoint

    def save(
        self,
        step: int,
        tensors: Mapping[str, Tensor],
        state: dict[str, Any],
        *,
        rank_state: Any = None,
        write_extra: Callable[[Path], None] | None = None,
        protect: Collection[int] = (),
    ) -> None:
        """Saves a checkpoint of `step`, replacing any earlier one of the same step.

        Checkpoints beyond the newest `keep_last` are then removed, except for steps in `protect`.
        The caller may modify the arguments once this returns. Only `write_extra` may run later:
        rank 0 calls it with the checkpoint's folder, on the background thread if there is one.
        """
        self.wait()
        ranks = RankGroup(self._group, f"cannot save {folders.step_folder(self.root, step)}")
        save = _Save(step, frozenset({step, *protect}), write_extra)

        def snapshot() -> None:
            save.shards = {key: local_part(tensors[key]) for key in self._keys_to_write}
            if rank_state is not None:
                save.texts[rank_state_file(ranks.rank)] = tagged.dumps(rank_state)
            if ranks.rank == 0:
                save.texts[STATE] = json.dumps(state, indent=2).encode() + b"\n"
                save.texts[INDEX] = self._index_text
            if self._writer:
                copy_to_host(save.shards, self._buffers, self._device)
                save.shards = self._buffers

        self._plan(tensors, ranks)
        ranks.each(snapshot)
        if self._writer:
            self._pending = self._writer.submit(self._write, save, ranks)
        else:
            self._write(save, ranks)

    def failed(self) -> bool:
        """Returns whether the background save has failed, without blocking.

        `wait` raises the failure itself.
        """
        pending = self._pending
        return pending is not None and pending.done() and pending.exception() is not None

    def wait(self) -> None:
        """Blocks until the background save is committed, or raises its failure."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def settle(self) -> None:
        """Blocks until nothing is being written, whether or not the save succeeds."""
        if self._pending is not None:
            self._pending.exception()

    def _recover(self) -> list[Path]:
        folders.recover(self.root)
        found = folders.committed(self.root)
        if not found and (damaged := folders.damaged(self.root)):
            raise CheckpointError(none_whole(f"{damaged[-1].name} was set aside earlier"))
        return found

    def _plan(self, tensors: Mapping[str, Tensor], ranks: RankGroup) -> None:
        """Decides which tensors this rank writes.

        Planning costs more with more ranks, so a plan is reused until some rank's blocks change.
        """
        held: dict[str, LocalBlock] = {}

        def changed() -> bool:
            held.update(local_blocks(tensors))
            return held != self._local_blocks

        def assign_writers(inventories: list[Inventory]) -> list[list[str]]:
            index, keys_to_write = plan_save(inventories)
            self._index_text = dump_index(index)
            return keys_to_write

        if any(ranks.each(changed)):
            self._keys_to_write = ranks.ask_first(inventory(held), assign_writers)
            self._local_blocks = held

    def _write(self, save: _Save, ranks: RankGroup) -> None:
        partial = folders.step_folder(self.root, save.step).with_suffix(".partial")
        try:
            ranks.first(lambda: folders.begin(partial))
            parts = ranks.each(lambda: _write_part(partial, save, ranks.rank))
            files = {name: digest for part in parts for name, digest in part.items()}
            ranks.first(lambda: self._commit(partial, save, files))
        except CheckpointError:
            if ranks.rank == 0:  # gives a full disk its space back
                shutil.rmtree(partial, ignore_errors=True)
            raise

    def _commit(self, partial: Path, save: _Save, files: dict[str, Digest]) -> None:
        if unseen := files.keys() - {path.name for path in partial.iterdir()}:
            raise CheckpointError(
                f"rank 0 cannot see {min(unseen)}; put run_dir on storage that all ranks share"
            )
        if save.write_extra:
            with naming(partial):
                save.write_extra(partial)
        for path in partial.rglob("*"):
            name = path.relative_to(partial).as_posix()
            if name not in files:
                sync(path)
                if path.is_file():
                    files[name] = read_digest(path)
        write_manifest(partial, Manifest(save.step, dict(sorted(files.items()))))
        folders.commit(partial)
        folders.retain(self.root, self._keep_last, save.protect)


def _write_part(folder: Path, save: _Save, rank: int) -> dict[str, Digest]:
    folder.mkdir(parents=True, exist_ok=True)  # a network file system may not show it yet
    files = {name: write_file(folder / name, [text]) for name, text in save.texts.items()}
    if save.shards:
        files[shard_file(rank)] = write_file(folder / shard_file(rank), serialize(save.shards))
    sync(folder)
    return files


def _set_aside(skipped: dict[Path, str], used: Checkpoint) -> None:
    for folder, reason in skipped.items():
        outcome = f"It is now {folders.set_aside(folder).name}; resuming from {used.path.name}"
        logger.warning("%s is damaged: %s. %s.", folder, reason, outcome)
