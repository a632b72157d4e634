"""Where training batches come from: the recipe's sources, or a user's loader."""

import logging
from typing import Any, Protocol

from ...data.rows.batch import LocalBatch
from ...data.rows.loader import LocalBatches
from ...data.rows.segments import Blend
from ...data.rows.synced_loader import SyncedLoader
from ..engine.batch_plan import BatchPlan
from ..errors import RunError
from ..state import TrainState
from ..tracking.record import Record
from .blending import Blending
from .seeds import derived_seed

log = logging.getLogger(__name__)


class Stream(Protocol):
    def follow(self, state: TrainState) -> list[Record]:
        """Takes up the blend that `state` calls for, before `next`. Returns any record of that."""

    def next(self) -> LocalBatch | None:
        """Returns this replica's local batch for the next step, or None at the end of the data."""

    def sources(self, first: int, samples: int) -> list[str] | None:
        """Returns the source name of each row in a local batch, or None for a user's loader.

        The local batch is this replica's part of the `samples` rows that start at sample `first`.
        """

    def progress(self, consumed: int) -> dict[str, dict[str, Any]]:
        """Returns each source's samples, epochs and latest share. A user's loader has none."""


class FileStream:
    """Takes training batches from the recipe's sources, following the blend as it changes."""

    def __init__(
        self, blending: Blending, state: TrainState, plan: BatchPlan, replica: int
    ) -> None:
        self._blending, self._replica, self._replicas = blending, replica, plan.replicas
        self._rows = blending.rows.blended(Blend(state.blend))
        size = plan.global_batch_size
        self._local_batches = LocalBatches(
            blending.planned(state, size), state.consumed_train_samples, plan.sizes(size), replica
        )

    def follow(self, state: TrainState) -> list[Record]:
        blend, records = self._blending.follow(self._rows.blend, state)
        if blend is not self._rows.blend:
            self._rows = self._rows.blended(blend)
        return records

    def next(self) -> LocalBatch:
        return self._local_batches.take(self._rows)

    def sources(self, first: int, samples: int) -> list[str]:
        mine = range(first + self._replica, first + samples, self._replicas)
        return [self._rows.blend[index][0] for index in mine]

    def progress(self, consumed: int) -> dict[str, dict[str, Any]]:
        samples, epochs = self._rows.samples(consumed), self._rows.epochs(consumed)
        shares = self._rows.blend.shares(consumed - 1)
        return {
            name: {"samples": count, "epochs": epochs[name], "weight": float(shares.get(name, 0))}
            for name, count in samples.items()
        }


class LoaderStream:
    """Takes training batches from a user's loader.

    With `repeat`, the loader is iterated again whenever all replicas have run out.
    """

    def __init__(
        self, loader: SyncedLoader, global_batch_size: int, seed: int, repeat: bool
    ) -> None:
        self._loader, self._size, self._seed, self._repeat = loader, global_batch_size, seed, repeat

    def follow(self, state: TrainState) -> list[Record]:
        return []

    def next(self) -> LocalBatch | None:
        loader = self._loader
        if loader.passes and ((local_batch := loader.take(self._size)) or not self._repeat):
            return local_batch
        loader.start_pass(derived_seed(self._seed, loader.passes), epoch=loader.passes)
        if local_batch := loader.take(self._size):
            return local_batch
        if loader.passes == 1:
            raise RunError("train_loader gave no data on any rank")
        log.warning("train_loader ran dry before train_iters and does not restart; the run ends")
        return None

    def sources(self, first: int, samples: int) -> None:
        return None

    def progress(self, consumed: int) -> dict[str, dict[str, Any]]:
        return {}
