"""Copies tensors to host memory, for a background save to write while training goes on."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor


class Staging(Protocol):
    """What a background save needs from the device that holds the tensors."""

    def host_buffer(self, like: Tensor) -> Tensor:
        """Returns an empty CPU tensor with `like`'s shape and dtype, pinned for a GPU device."""

    def synchronize(self) -> None:
        """Blocks until the copies that were started have finished."""


class HostStaging:
    """Staging for tensors that are on the CPU, where copies are synchronous."""

    def host_buffer(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")

    def synchronize(self) -> None:
        pass


HOST = HostStaging()


def copy_to_host(shards: Mapping[str, Tensor], buffers: dict[str, Tensor], device: Staging) -> None:
    """Copies `shards` into `buffers`, reusing old buffers, which are slow to allocate and pin."""
    for key in buffers.keys() - shards.keys():
        del buffers[key]
    for key, shard in shards.items():
        old = buffers.get(key)
        if old is None or (old.shape, old.dtype) != (shard.shape, shard.dtype):
            buffers[key] = device.host_buffer(shard)
        buffers[key].copy_(shard, non_blocking=True)
    device.synchronize()
