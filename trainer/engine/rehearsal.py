"""Tests whether a micro-batch size fits in memory, by rehearsing it on this rank alone.

A rank that runs out of memory in a real step leaves the others waiting in a collective, so a real
step cannot be used to search for a size. A rehearsal runs on a throwaway copy of this rank's part
of the model. Its collectives allocate their usual memory but reach no other rank, so each rank can
fail and try again by itself.
"""

from contextlib import ExitStack

from ...data.rows.batch import Batch, LocalBatch
from ..devices import Device, release_memory
from .batch_plan import BatchPlan
from .engine import Engine

HEADROOM = 0.08  # the fraction of device memory left free for fragmentation and NCCL's buffers


class Headroom:
    """Reserves `HEADROOM` of the device during a search, so that the size found has room to spare.

    The memory is held from the first attempt to the end of the search. If it were released between
    attempts, the heap would grow into it and never give it back.
    """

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
    """Runs `micro_batch` as many times as it takes to reach a real step's peak memory."""
    # Training peaks by the second micro-batch, when the first one's gradients are in memory too.
    # A pipeline runs them all, because its buffers grow with each one.
    steps = plan.micro_steps(plan.global_batch_size) if training else 1
    steps = steps if plan.pipeline_ranks > 1 else min(steps, 2)
    rows = Batch.concatenate([micro_batch] * steps)
    engine.rehearse(LocalBatch(rows, [len(rows)] * plan.replicas), plan, training)
