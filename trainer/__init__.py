"""The trainer: trains a model on one or many ranks, and scores it on held-out sets.

Read `loop.py` first, for the order of events in a run. `__all__` is the public API. Each of its
names is imported on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..checkpointing.errors import CheckpointError
    from ..data.errors import DataError
    from ..data.rows.batch import Batch
    from .api import Trainer
    from .engine.search import find_batch_size
    from .errors import RunError
    from .model.interface import Projection
    from .parallel.plan import ParallelPlan
    from .recipe.recipe import Recipe
    from .setup.loaders import LoaderContext
    from .state import TrainState
    from .validation.config import ValidationConfig

__all__ = [
    "Batch",
    "CheckpointError",
    "DataError",
    "LoaderContext",
    "ParallelPlan",
    "Projection",
    "Recipe",
    "RunError",
    "TrainState",
    "Trainer",
    "ValidationConfig",
    "find_batch_size",
]

_HOMES = {
    "Batch": "..data.rows.batch",
    "CheckpointError": "..checkpointing.errors",
    "DataError": "..data.errors",
    "LoaderContext": ".setup.loaders",
    "ParallelPlan": ".parallel.plan",
    "Projection": ".model.interface",
    "Recipe": ".recipe.recipe",
    "RunError": ".errors",
    "TrainState": ".state",
    "Trainer": ".api",
    "ValidationConfig": ".validation.config",
    "find_batch_size": ".engine.search",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
