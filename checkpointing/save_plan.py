"""Plans which rank writes which block of each tensor. Rank 0 makes the plan for all ranks.

Several ranks may hold the same block, as they do of a replicated tensor. Each block is written only
once, and the writing is spread over the ranks that hold it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from .errors import CheckpointError
from .index import DTYPES, Chunk, Entry, Index, LocalBlock

# One rank's keys, grouped by the block that it holds of them.
Inventory = dict[LocalBlock, list[str]]


@dataclass(frozen=True, eq=False)
class _Partition:
    """How a tensor is divided among the ranks. The lists have one item for each block to write."""

    shape: tuple[int, ...]
    dtype: str
    blocks: list[LocalBlock]
    nbytes: list[int]
    holders: list[list[int]]


def inventory(held: Mapping[str, LocalBlock]) -> Inventory:
    keys = defaultdict(list)
    for key, block in held.items():
        keys[block].append(key)
    return dict(keys)


def plan_save(inventories: list[Inventory]) -> tuple[Index, list[list[str]]]:
    """Returns the checkpoint's index and, for each rank, the keys that it must write.

    Each distinct block gets one writer: of the ranks that hold it, the one with the fewest bytes to
    write so far.
    """
    index, entry_for = {}, cache(_entry)
    keys_to_write: list[list[str]] = [[] for _ in inventories]
    load = [0] * len(inventories)  # bytes
    for key, partition in _partitions(inventories).items():
        writers = []
        for nbytes, ranks in zip(partition.nbytes, partition.holders, strict=True):
            writer = ranks[0] if len(ranks) == 1 else min(ranks, key=load.__getitem__)
            load[writer] += nbytes
            keys_to_write[writer].append(key)
            writers.append(writer)
        index[key] = entry_for(partition, tuple(writers))
    return index, keys_to_write


def _partitions(inventories: list[Inventory]) -> dict[str, _Partition]:
    """Returns how each tensor is divided, sorted by key. Tensors held alike share one object."""
    groups: list[tuple[int, LocalBlock]] = []
    groups_of = defaultdict(list)  # each key's indices into `groups`, which are quick to compare
    for rank, held in enumerate(inventories):
        for block, keys in held.items():
            for key in keys:
                groups_of[key].append(len(groups))
            groups.append((rank, block))

    partitions = {}
    known: dict[tuple[int, ...], _Partition] = {}
    for key, places in sorted(groups_of.items()):
        if (case := tuple(places)) not in known:
            known[case] = _partition(key, [groups[place] for place in places])
        partitions[key] = known[case]
    return partitions


def _partition(key: str, held: list[tuple[int, LocalBlock]]) -> _Partition:
    _, first = held[0]
    holders = defaultdict(list)
    for rank, block in held:
        if (block.shape, block.dtype) != (first.shape, first.dtype):
            raise CheckpointError(f"the ranks disagree on the shape or dtype of {key}")
        # Two pipeline stages may shard a tied weight differently; only the first way is saved.
        if block.layout == first.layout and 0 not in block.sizes:
            holders[block].append(rank)
    counts = [math.prod(block.sizes) for block in holders]
    if sum(counts) != math.prod(first.shape):
        raise CheckpointError(f"the ranks' shards of {key} do not add up to the whole tensor")
    nbytes = [count * DTYPES[first.dtype].itemsize for count in counts]
    return _Partition(first.shape, first.dtype, list(holders), nbytes, list(holders.values()))


def _entry(partition: _Partition, writers: tuple[int, ...]) -> Entry:
    chunks = [
        Chunk(writer, block.offsets, block.sizes)
        for writer, block in zip(writers, partition.blocks, strict=True)
    ]
    return Entry(partition.shape, partition.dtype, chunks)
