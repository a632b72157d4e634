"""Trying a micro-batch size on a throwaway copy of this rank's part of the model.

Its collectives reach no other rank, so a rank that runs out of memory leaves nobody waiting.
"""

import mmap
import resource
from collections.abc import Callable

import torch

from ...data.batch import Batch, Share
from ..engine import Engine
from ..parallel.sharding import local
from .plan import BatchPlan
from .search import release_memory

HEADROOM = 0.08  # of the device, for fragmentation and NCCL's buffers


def capacity(device: torch.device) -> int:
    """Bytes of device memory. On a CPU, the process's limit, or 0 without one."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return max(0, resource.getrlimit(resource.RLIMIT_DATA)[0])


class Headroom:
    """Held from a search's first attempt to its end, or the heap would grow into it for good."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._block: torch.Tensor | mmap.mmap | None = None

    def hold(self) -> None:
        size = int(HEADROOM * capacity(self._device))
        if self._block is not None or not size:
            return
        if self._device.type == "cuda":
            self._block = torch.empty(size, dtype=torch.uint8, device=self._device)
            return
        try:  # not a tensor, whose memory malloc may keep once it is freed
            self._block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError from error

    def close(self) -> None:
        if self._block is not None:
            self._block = None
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
