"""A user's own loaders: what they are told, how they are named, and their saved state."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ...checkpointing.checkpoint import Checkpoint
from ...data.rows.batch import Batch
from ...data.rows.synced_loader import Replicas, SyncedLoader
from ..engine.batch_plan import BatchPlan
from ..errors import RunError
from ..parallel.mesh import Mesh
from ..validation.config import SetOptions, ValidationConfig
from ..validation.schedule import Schedule
from ..validation.sets import LoaderSet
from .job import Job, UserParts

Loader = Iterable[Any]
Loaders = Loader | Mapping[str, Loader]


@dataclass(frozen=True)
class LoaderContext:
    """What a provider needs in order to make this replica's loaders."""

    replica: int
    """Which data-parallel replica this is. Each must yield its own part of the data."""
    replicas: int
    seq_len: int
    """No batch may be wider."""
    train_samples: int | None
    """What the whole run trains on, over all replicas. None without `train_iters`."""
    _schedule_of: Callable[[str], Schedule] = field(repr=False)
    _train_iters: int | None = field(repr=False)

    def samples_needed(self, name: str) -> int | None:
        """What the whole run scores of this set, over all replicas, with the step-zero round.

        None if that is not fixed: each round takes the whole set, or the run has no set length.
        """
        schedule = self._schedule_of(name)
        if schedule.limit is None or self._train_iters is None:
            return None
        return schedule.limit * (schedule.rounds(self._train_iters) if self._train_iters else 1)


def _provided(given: Any, context: LoaderContext) -> Any:
    return given(context) if callable(given) and not isinstance(given, Iterable) else given


def name_loaders(loaders: Loaders, config: ValidationConfig) -> dict[str, Loader]:
    """One loader, a list and a mapping all become name -> loader."""
    try:
        if isinstance(loaders, Mapping):
            named = {str(name): loader for name, loader in loaders.items()}
        else:
            listed: list[Loader] = [loaders]
            if isinstance(loaders, list | tuple) and loaders and not _is_batch(loaders[0]):
                listed = list(loaders)
            named = dict(zip(config.names(len(listed)), listed, strict=True))
        config.check_names([*config.sets, *named])
    except ValueError as error:
        raise RunError(f"validation: {error}") from error
    return named


def _is_batch(value: Any) -> bool:
    arrays = Tensor | np.ndarray
    pair = isinstance(value, tuple) and len(value) > 0 and isinstance(value[0], arrays)
    return pair or isinstance(value, arrays | Batch | Mapping)


class UserLoaders:
    """The users' loaders of a run, and the part of a checkpoint that is theirs."""

    def __init__(self, mesh: Mesh, job: Job, user: UserParts) -> None:
        self._mesh, self._seq_len = mesh, job.recipe.data.seq_len
        self._vocab_size = job.model_spec.vocab_size
        config, plan = job.recipe.validation, job.train_plan
        iters = job.recipe.training.train_iters if plan else 0

        def options(name: str) -> SetOptions:
            return config.loader_options.get(name, SetOptions())

        def schedule(name: str) -> Schedule:
            return Schedule.of(config, options(name), job.eval_plan.global_batch_size)

        samples = iters * plan.global_batch_size if plan and iters else iters
        context = LoaderContext(
            mesh.replica, mesh.layout.replicas, self._seq_len, samples, schedule, iters
        )
        self.train: SyncedLoader | None = None
        if plan and user.train_loader is not None:
            self.train = self._synced(_provided(user.train_loader, context), "train_loader", plan)
        loaders = {}
        if user.validation_loaders is not None:
            loaders = name_loaders(_provided(user.validation_loaders, context), config)
        if unknown := config.loader_options.keys() - loaders.keys():
            raise RunError(f"validation.loader_options: no loader is named {min(unknown)}")
        self.sets: list[LoaderSet] = []
        for name, loader in loaders.items():
            synced, due = (
                self._synced(loader, f"validation set {name}", job.eval_plan),
                schedule(name),
            )
            if synced.single_pass and due.limit and not due.rolling:
                raise RunError(
                    f"validation set {name}: a fixed window needs a loader that restarts"
                )
            self.sets.append(LoaderSet(name, due, options(name).max_regression, synced))

    def _synced(self, loader: Loader, label: str, plan: BatchPlan) -> SyncedLoader:
        mesh = self._mesh
        links = mesh.world.host, mesh.replica_host, mesh.world.exchange.post
        replicas = Replicas(mesh.replica, plan.replicas, mesh.leads_replica, *links)
        return SyncedLoader(
            loader, label, replicas, plan.local_batch_size, self._seq_len, self._vocab_size
        )

    def state(self) -> dict[str, Any] | None:
        sets = {entry.name: entry.committed for entry in self.sets if entry.committed}
        if self.train is None and not sets:
            return None
        train = self.train.state_dict() if self.train else None
        return {"layout": self._layout(), "train": train, "sets": sets}

    def restore(self, checkpoint: Checkpoint) -> None:
        first = checkpoint.rank_state(0)
        if first is None or not (self.train or any(s.name in first["sets"] for s in self.sets)):
            return
        if first["layout"] != self._layout():
            raise RunError(
                f"{checkpoint.path} holds the places of your own loaders on {first['layout']}, "
                f"which mean nothing on {self._layout()}. Resume on the first layout, or start "
                "a new run_dir with checkpoint.finetune_from"
            )
        saved = checkpoint.rank_state(self._mesh.world.rank)
        if self.train and saved["train"]:
            self.train.load_state_dict(saved["train"])
        for entry in self.sets:
            if entry.schedule.rolling and entry.name in saved["sets"]:
                entry.committed = saved["sets"][entry.name]
                entry.loader.load_state_dict(saved["sets"][entry.name])

    def _layout(self) -> str:
        layout = self._mesh.layout
        return f"{layout.replicas} replica(s) with tp {layout.tp} and pp {layout.pp}"
