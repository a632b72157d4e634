"""Trying a micro-batch size on a throwaway copy of this rank's part of the model.

Its collectives reach no other rank, so a rank that runs out of memory leaves nobody waiting.
"""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from ...data.batch import Batch, Share
from ..devices import Device, release_memory
from ..engine import Engine
from ..parallel.sharding import local
from .plan import BatchPlan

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


def synthetic_rows(rows: int, seq_len: int) -> Batch:
    """Rows of one document, with every target present."""
    return Batch.of({key: torch.zeros(rows, seq_len).long() for key in ("inputs", "targets")})


def rehearse(build: Callable[[], Engine], plan: BatchPlan, training: bool, seq_len: int) -> None:
    engine = build()  # anew each time, as a failure leaves FSDP half-way through a step
    with torch.no_grad():
        for parameter in engine.model.parameters.values():
            local(parameter).zero_()

    # From the second pass on the gradients are there too; a pipeline's buffers grow with each.
    steps = plan.micro_steps(plan.global_batch_size) if training else 1
    steps = steps if plan.pipeline_ranks > 1 else min(steps, 2)
    rows = synthetic_rows(plan.micro_batch_size * steps, seq_len)
    engine.rehearse(Share(rows, [len(rows)] * plan.replicas), plan, training)
