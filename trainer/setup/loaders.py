"""Opens a user's own loaders: names them, and wraps each in a `SyncedLoader`.

In place of a loader, a user may give a provider: a function that takes a `LoaderContext` and
returns the loader or loaders.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ...data.rows.batch import Batch
from ...data.rows.synced_loader import Replicas, SyncedLoader
from ..engine.batch_plan import BatchPlan
from ..errors import RunError
from ..parallel.mesh import Mesh
from ..saving.user_loaders import UserLoaders
from ..validation.config import SetOptions, ValidationConfig
from ..validation.schedule import Schedule
from ..validation.sets import LoaderSet
from .job import Job, UserParts

Loader = Iterable[Any]
Loaders = Loader | Mapping[str, Loader]


@dataclass(frozen=True)
class LoaderContext:
    """The argument to a provider, which is a function that builds this replica's loaders."""

    replica: int
    """Which data-parallel replica this is. Each must yield its own part of the data."""
    replicas: int
    seq_len: int
    """The most tokens that a row of a batch may have."""
    train_samples: int | None
    """How many samples the whole run trains on, over all replicas. None without `train_iters`."""
    _schedule_of: Callable[[str], Schedule] = field(repr=False)
    _train_iters: int | None = field(repr=False)

    def samples_needed(self, name: str) -> int | None:
        """Returns how many samples of the set `name` the whole run scores, over all replicas.

        The count includes the step-zero round. It is None if it cannot be known in advance, because
        each round takes the whole set or the run has no `train_iters`.
        """
        schedule = self._schedule_of(name)
        if schedule.limit is None or self._train_iters is None:
            return None
        return schedule.limit * (schedule.rounds(self._train_iters) if self._train_iters else 1)


def _call_if_provider(given: Any, context: LoaderContext) -> Any:
    return given(context) if callable(given) and not isinstance(given, Iterable) else given


def name_loaders(loaders: Loaders, config: ValidationConfig) -> dict[str, Loader]:
    """Turns one loader, a list of loaders or a mapping into a mapping from name to loader."""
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


def open_loaders(mesh: Mesh, job: Job, user: UserParts) -> UserLoaders:
    config, plan, seq_len = job.recipe.validation, job.train_plan, job.recipe.data.seq_len
    iters = job.recipe.training.train_iters if plan else 0

    to_batch = job.precedent.batch_reader(job.model_spec)

    def options(name: str) -> SetOptions:
        return config.loader_options.get(name, SetOptions())

    def schedule(name: str) -> Schedule:
        return Schedule.of(config, options(name), job.eval_plan.global_batch_size)

    def synced(loader: Loader, label: str, plan: BatchPlan) -> SyncedLoader:
        links = mesh.world.host, mesh.replica_host, mesh.world.exchange.post
        replicas = Replicas(mesh.replica, plan.replicas, mesh.leads_replica, *links)
        sizes = plan.local_batch_size, seq_len, job.model_spec.vocab_size
        return SyncedLoader(loader, label, replicas, *sizes, to_batch)

    def loader_set(name: str, given: Loader) -> LoaderSet:
        loader, due = synced(given, f"validation set {name}", job.eval_plan), schedule(name)
        if loader.single_pass and due.limit and not due.rolling:
            raise RunError(f"validation set {name}: a fixed window needs a loader that restarts")
        return LoaderSet(name, due, options(name), loader)

    samples = iters * plan.global_batch_size if plan and iters else iters
    context = LoaderContext(mesh.replica, mesh.layout.replicas, seq_len, samples, schedule, iters)
    train, named = None, {}
    if plan and user.train_loader is not None:
        train = synced(_call_if_provider(user.train_loader, context), "train_loader", plan)
    if user.validation_loaders is not None:
        named = name_loaders(_call_if_provider(user.validation_loaders, context), config)
    if unknown := config.loader_options.keys() - named.keys():
        raise RunError(f"validation.loader_options: no loader is named {min(unknown)}")
    return UserLoaders(mesh, train, [loader_set(name, given) for name, given in named.items()])
