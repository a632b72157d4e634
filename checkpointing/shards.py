"""Writes tensor data as one safetensors file per rank, and reads it back into any layout.

torch.distributed.checkpoint's files are not used, because they are pickles, which can run code and
which name classes that are private to one torch version.
"""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .errors import CheckpointError
from .index import DTYPE_NAMES, Entry, Index, local_blocks, shard_file
from .index_file import INDEX
from .load_plan import plan_load
from .tensor_files import open_tensors


@torch.no_grad()
def local_part(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def serialize(shards: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """Yields a safetensors file in pieces, so it can be hashed and written but never held whole."""
    keys = sorted(shards, key=lambda key: -shards[key].itemsize)  # keeps every tensor aligned
    header, end = {}, 0
    for key in keys:
        shard = shards[key]
        start, end = end, end + shard.nbytes
        dtype = DTYPE_NAMES[shard.dtype]
        header[key] = {"dtype": dtype, "shape": list(shard.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for key in keys:
        flat = shards[key].cpu().contiguous().as_strided([shards[key].numel()], [1])
        yield flat.view(torch.uint8).numpy().data


def read_into(tensors: Mapping[str, Tensor], folder: Path, index: Index) -> None:
    """Fills this rank's part of each tensor from the stored chunks that overlap it."""
    sizes_by_rank = cache(_sizes_by_rank)
    for rank, reads in plan_load(index, local_blocks(tensors)).items():
        with open_tensors(folder / shard_file(rank)) as file:
            for key, read in reads.items():
                entry, header = index[key], file.get_slice(key)
                listed = entry.dtype, sizes_by_rank(entry)[rank]
                if (stored := (header.get_dtype(), header.get_shape())) != listed:
                    raise CheckpointError(
                        f"{shard_file(rank)} has {key} as {stored}, but {INDEX} says {listed}"
                    )
                source = _block(file.get_tensor(key), read.source, read.sizes)
                _block(local_part(tensors[key]), read.target, read.sizes).copy_(source)


def _sizes_by_rank(entry: Entry) -> dict[int, list[int]]:
    return {chunk.rank: list(chunk.sizes) for chunk in entry.chunks}


def _block(tensor: Tensor, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> Tensor:
    for dim, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        tensor = tensor.narrow(dim, offset, size)
    return tensor
