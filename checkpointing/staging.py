"""The copy in host memory that a background save writes from, while training goes on."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor


class Staging(Protocol):
    """What a background save needs from the device that holds the tensors."""

    def host_buffer(self, like: Tensor) -> Tensor:
        """An empty CPU tensor of that shape and dtype; pinned on a GPU."""

    def synchronize(self) -> None:
        """Blocks until the copies that were started have finished."""


class HostStaging:
    """For tensors on the CPU, where a copy has finished when it returns."""

    def host_buffer(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")

    def synchronize(self) -> None:
        pass


HOST = HostStaging()


def copy_to_host(shards: Mapping[str, Tensor], buffers: dict[str, Tensor], device: Staging) -> None:
    """Makes `buffers` a copy of `shards`, reusing its memory, which is slow to get and to pin."""
    for key in buffers.keys() - shards.keys():
        del buffers[key]
    for key, shard in shards.items():
        old = buffers.get(key)
        if old is None or (old.shape, old.dtype) != (shard.shape, shard.dtype):
            buffers[key] = device.host_buffer(shard)
        buffers[key].copy_(shard, non_blocking=True)
    device.synchronize()
