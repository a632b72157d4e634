"""Tensor data: one safetensors file per rank, readable into any other layout.

torch.distributed.checkpoint works out the resharding. Its own files are not used, because they
are pickles, which can run code and which name classes that are private to one torch version.
"""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor

from .errors import CheckpointError
from .index import DTYPE_NAMES, DTYPES, Chunk, Entry, Holding, Index, holding


def shard_file(rank: int) -> str:
    return f"tensors-{rank:05d}.safetensors"


@torch.no_grad()
def local_part(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def serialize(shards: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """A safetensors file in pieces, so that it is hashed as it is written and never held whole."""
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


def read_into(
    tensors: Mapping[str, Tensor], folder: Path, index: Index, verified: Collection[str]
) -> None:
    """Fills this rank's part of each tensor from the stored chunks that overlap it."""
    if missing := sorted(tensors.keys() - index.keys()):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(f"it lacks the tensor {missing[0]}{more}")
    reads: dict[str, list[tuple[str, ReadItem]]] = defaultdict(list)
    for key, tensor in tensors.items():
        for chunk, item in _overlaps(key, index[key], holding(key, tensor)):
            reads[shard_file(chunk.rank)].append((key, item))
    if unlisted := sorted(reads.keys() - set(verified)):
        raise CheckpointError(f"{unlisted[0]} is not in its manifest")
    for name, items in reads.items():
        with safe_open(folder / name, framework="pt") as file:
            for key, item in items:
                source = _block(file.get_tensor(key), item.storage_offsets, item.lengths)
                _block(local_part(tensors[key]), item.dest_offsets, item.lengths).copy_(source)


def _overlaps(key: str, entry: Entry, wanted: Holding) -> list[tuple[Chunk, ReadItem]]:
    if entry.shape != wanted.shape:
        raise CheckpointError(f"its {key} has shape {list(entry.shape)}, not {list(wanted.shape)}")
    if not math.prod(wanted.sizes):
        return []
    stored = TensorStorageMetadata(
        TensorProperties(DTYPES[entry.dtype]),
        torch.Size(entry.shape),
        [_extent(chunk) for chunk in entry.chunks],
    )
    items = create_read_items_for_chunk_list(key, stored, [_extent(wanted)])
    if sum(math.prod(item.lengths) for item in items) != math.prod(wanted.sizes):
        raise CheckpointError(f"it holds only part of {key}")
    chunks = {chunk.offsets: chunk for chunk in entry.chunks}
    return [(chunks[tuple(item.storage_index.offset or ())], item) for item in items]


def _extent(block: Chunk | Holding) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(block.offsets), torch.Size(block.sizes))


def _block(tensor: Tensor, offsets: torch.Size, sizes: torch.Size) -> Tensor:
    for dim, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        tensor = tensor.narrow(dim, offset, size)
    return tensor
