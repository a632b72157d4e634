"""All that differs between a CPU and a GPU. No other module asks which one it runs on."""

import gc

import torch

from .base import Device
from .cpu import Cpu
from .cuda import Cuda, claim_gpu

__all__ = ["Device", "of", "of_this_rank", "release_memory"]

# By torch's device type. The tests put `Cuda` under another type, to run its branches with no GPU.
KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}


def of(location: torch.device) -> Device:
    return KINDS[location.type](location)


def of_this_rank() -> Device:
    return of(claim_gpu() or torch.device("cpu"))


def release_memory() -> None:
    """Gives back what a failed attempt held, and what the GPU's allocator has cached."""
    gc.collect()
    torch.cuda.empty_cache()
