"""The real `Cuda` device class over CPU or meta tensors, with `torch.cuda` played by `Gpu`."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch

from heldout.trainer import devices
from heldout.trainer.devices import cuda
from tests.stand_in import flash
from tests.stand_in.allocations import Allocations


@dataclass
class Gpu:
    name: str = "NVIDIA H100 80GB HBM3"
    capability: tuple = (9, 0)
    memory: int | None = None  # given, tensors are counted against it and nothing is compiled
    exact_flash: bool = False  # FlashAttention takes any type, to be compared without rounding
    launches: list = field(default_factory=list)  # each forward one's documents and `max_q`
    waits: int = 0
    pinned: int = 0
    allocations: Allocations = field(default_factory=Allocations)

    def use_briefly(self, size):
        self.allocations.use_briefly(size)
        torch.empty(size, dtype=torch.uint8)  # for the profiler

    def pin(self, tensor):
        self.pinned += 1
        return tensor

    # What `torch.cuda` offers

    def is_available(self):
        return False  # so a rank computes on the CPU, which `KINDS` says is a GPU

    def get_device_name(self, device):
        return self.name

    def get_device_capability(self, device):
        return self.capability

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=self.memory or 2**30)

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)

    def synchronize(self, device):
        self.waits += 1

    def max_memory_allocated(self, device):
        return self.allocations.peak

    def reset_peak_memory_stats(self, device):
        self.allocations.peak = self.allocations.now


class StandIn(cuda.Cuda):
    collective_backend = "gloo"

    def host_buffer(self, like):
        return torch.empty(like.shape, dtype=like.dtype).pin_memory()

    def matmul_rate(self, dtype, size, repeats):
        return super().matmul_rate(dtype, 64, repeats)


@contextmanager
def stand_in_gpu(on="cpu", backend="aot_eager", **options):
    """Inside, tensors on that kind of device take the CUDA branches. Yields the `Gpu`.

    aot_eager traces the same forward and backward graphs as Inductor, and skips the C++ compiler.
    """
    gpu = Gpu(**options)
    with ExitStack() as stack:
        stack.callback(flash.register(gpu)._destroy)
        for patched in (
            patch.dict(devices.KINDS, {on: StandIn}),
            patch.object(cuda, "cuda", gpu),
            patch.object(cuda, "find_spec", lambda name: object()),  # Triton is installed
            patch.object(torch.Tensor, "pin_memory", lambda tensor: gpu.pin(tensor)),
            patch.object(torch, "compile", partial(torch.compile, backend=backend)),
        ):
            stack.enter_context(patched)
        if gpu.exact_flash:
            stack.enter_context(patch.object(cuda, "flash_attention_takes", lambda *_: True))
        if gpu.memory:
            gpu.allocations.capacity = gpu.memory
            stack.enter_context(gpu.allocations)
        yield gpu
