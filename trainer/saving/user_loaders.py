"""Saves the positions of a user's own data loaders in a checkpoint, and restores them on resume.

Data from files needs nothing like this: the counters in `TrainState` are its whole state.
"""

from dataclasses import dataclass
from typing import Any

from ...checkpointing.checkpoint import Checkpoint, rank_state_file
from ...data.rows.synced_loader import SyncedLoader
from ..errors import RunError
from ..parallel.mesh import Mesh
from ..validation.sets import LoaderSet


@dataclass(frozen=True)
class UserLoaders:
    mesh: Mesh
    train: SyncedLoader | None
    sets: list[LoaderSet]

    def state(self) -> dict[str, Any] | None:
        sets = {entry.name: entry.committed for entry in self.sets if entry.committed}
        if self.train is None and not sets:
            return None
        train = self.train.state_dict() if self.train else None
        return {"layout": self._layout(), "train": train, "sets": sets}

    def restore(self, checkpoint: Checkpoint) -> None:
        world = self.mesh.world
        with world.together():
            first, saved = _read(checkpoint, 0), _read(checkpoint, world.rank)
        if first is None or not (self.train or any(s.name in first["sets"] for s in self.sets)):
            return
        if first["layout"] != self._layout():
            raise RunError(
                f"{checkpoint.path} holds the places of your own loaders on {first['layout']}, "
                f"which mean nothing on {self._layout()}. Resume on the first layout, or start "
                "a new run_dir with checkpoint.finetune_from"
            )
        with world.together():
            if saved is None:
                raise _not_restorable(checkpoint, world.rank)
        if self.train and saved["train"]:
            self.train.load_state_dict(saved["train"])
        for entry in self.sets:
            if entry.schedule.rolling and entry.name in saved["sets"]:
                entry.committed = saved["sets"][entry.name]
                entry.loader.load_state_dict(saved["sets"][entry.name])

    def _layout(self) -> str:
        layout = self.mesh.layout
        cp = f", cp {layout.cp}" if layout.cp > 1 else ""  # released checkpoints name no cp
        return f"{layout.replicas} replica(s) with tp {layout.tp}{cp} and pp {layout.pp}"


def _read(checkpoint: Checkpoint, rank: int) -> dict[str, Any] | None:
    match checkpoint.rank_state(rank):
        case None:
            return None
        case {"layout": str(), "train": _, "sets": dict()} as saved:
            return dict(saved)
    raise _not_restorable(checkpoint, rank)


def _not_restorable(checkpoint: Checkpoint, rank: int) -> RunError:
    path = checkpoint.path / rank_state_file(rank)
    return RunError(f"{path} does not hold the state of your loaders; restore it from a copy")
