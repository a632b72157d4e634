"""Describes the blocks of tensors: which one a rank holds, and which rank's file stores each."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.tensor import DTensor

from .errors import CheckpointError

# The dtypes that a checkpoint can hold, keyed by their safetensors names.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class LocalBlock:
    """The block of one tensor that one rank has in memory."""

    shape: tuple[int, ...]  # of the whole tensor
    dtype: str
    layout: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Chunk:
    """A block of one tensor, stored under the tensor's key in the file of `rank`."""

    rank: int
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Entry:
    """The index's record of one tensor: its shape, its dtype and the chunks that store it.

    Tensors that are stored the same way share one `Entry` object, which hashes by identity.
    """

    shape: tuple[int, ...]
    dtype: str
    chunks: list[Chunk]


Index = dict[str, Entry]


def shard_file(rank: int) -> str:
    return f"tensors-{rank:05d}.safetensors"


def local_blocks(tensors: Mapping[str, Tensor]) -> dict[str, LocalBlock]:
    """Returns the block of each tensor that this rank has in memory."""
    held = {}
    known: dict[Hashable, LocalBlock] = {}  # torch is slow to locate a shard, and most are alike
    for key, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in DTYPE_NAMES:
            kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise CheckpointError(f"{key} has type {kind}, which a checkpoint cannot hold")
        layout = (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
        if (case := (tensor.shape, tensor.dtype, layout)) not in known:
            known[case] = _local_block(tensor)
        held[key] = known[case]
    return held


def _local_block(tensor: Tensor) -> LocalBlock:
    shape, dtype = tuple(tensor.shape), DTYPE_NAMES[tensor.dtype]
    if not isinstance(tensor, DTensor):
        return LocalBlock(shape, dtype, "whole", (0,) * tensor.ndim, shape)
    # torch's checkpoint planner is the only public API that says where a rank's shard lies.
    (item,) = create_default_local_save_plan({"": tensor}, is_coordinator=False).items
    assert item.tensor_data is not None
    chunk = item.tensor_data.chunk
    layout = f"{tensor.device_mesh.shape} {tensor.placements}"
    return LocalBlock(shape, dtype, layout, tuple(chunk.offsets), tuple(chunk.sizes))
