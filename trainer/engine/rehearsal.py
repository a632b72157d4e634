"""Trying a micro-batch size on a throwaway copy of this rank's part of the model.

Its collectives reach no other rank, so a rank that runs out of memory leaves nobody waiting.
"""

from contextlib import ExitStack

from ...data.rows.batch import Batch, LocalBatch
from ..devices import Device, release_memory
from .batch_plan import BatchPlan
from .engine import Engine

HEADROOM = 0.08  # of the device, for fragmentation and NCCL's buffers


class Headroom:
    """Held from a search's first attempt to its end, or the heap would grow into it for good."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._held: ExitStack | None = None

    def hold(self) -> None:
        if self._held is None and (size := int(HEADROOM * self._device.capacity)):
            held = ExitStack()
            held.enter_context(self._device.reserve(size))
            self._held = held

    def close(self) -> None:
        if self._held is not None:
            self._held.close()
            self._held = None
            release_memory()


def rehearse(engine: Engine, plan: BatchPlan, training: bool, micro_batch: Batch) -> None:
    # From the second pass on the gradients are there too; a pipeline's buffers grow with each.
    steps = plan.micro_steps(plan.global_batch_size) if training else 1
    steps = steps if plan.pipeline_ranks > 1 else min(steps, 2)
    rows = Batch.concatenate([micro_batch] * steps)
    engine.rehearse(LocalBatch(rows, [len(rows)] * plan.replicas), plan, training)
