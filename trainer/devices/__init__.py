"""Holds all that differs between a CPU and a GPU, so that no other module asks which it runs on.

Read `base.py` first: it defines the `Device` interface that `cpu.py` and `cuda.py` implement.
"""

import gc

import torch

from .base import Device
from .cpu import Cpu
from .cuda import Cuda, claim_gpu

__all__ = ["Device", "of", "of_this_rank", "release_memory"]

# The class for each torch device type. Tests put `Cuda` under another type, to run it with no GPU.
KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}


def of(location: torch.device) -> Device:
    return KINDS[location.type](location)


def of_this_rank() -> Device:
    return of(claim_gpu() or torch.device("cpu"))


def release_memory() -> None:
    """Frees unreachable tensors, such as a failed attempt's, and the GPU allocator's cache."""
    gc.collect()
    torch.cuda.empty_cache()
