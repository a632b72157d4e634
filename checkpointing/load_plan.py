"""Plans which parts of the stored chunks a rank must read to fill its own blocks.

This is what lets a checkpoint be resharded. A stored chunk and a rank's block are both boxes within
the whole tensor, given by offsets and sizes. The rank copies each chunk's overlap with its block,
so the layout that saved the checkpoint need not match the one that loads it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import product
from typing import NamedTuple

from .errors import CheckpointError
from .index import Entry, Index, LocalBlock
from .index_file import INDEX


class Read(NamedTuple):
    """The overlap of a stored chunk with the block that is being filled."""

    rank: int  # whose file has the chunk
    source: tuple[int, ...]  # where the overlap starts within the chunk
    target: tuple[int, ...]  # where it starts within the block
    sizes: tuple[int, ...]


def plan_load(index: Index, held: Mapping[str, LocalBlock]) -> dict[int, dict[str, Read]]:
    """Returns the reads that fill the `held` blocks, by the rank that wrote the file, then by key.

    Each held element is read exactly once.
    """
    if missing := sorted(held.keys() - index.keys()):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(f"it lacks the tensor {missing[0]}{more}")
    by_rank: dict[int, dict[str, Read]] = defaultdict(dict)
    reads_for = cache(_reads)  # the layers of a model repeat the same few cases
    for key, block in held.items():
        entry = index[key]
        if entry.shape != block.shape:
            shapes = f"{list(entry.shape)}, not {list(block.shape)}"
            raise CheckpointError(f"its {key} has shape {shapes}")
        if (reads := reads_for(entry, block)) is None:
            raise CheckpointError(f"its {INDEX} lists only part of {key}, or a part twice")
        for read in reads:
            by_rank[read.rank][key] = read
    return dict(by_rank)


def _reads(entry: Entry, block: LocalBlock) -> list[Read] | None:
    """Returns the stored chunks' overlaps with `block`, or None unless they fill it exactly."""
    chunks = entry.chunks
    for dim, (start, size) in enumerate(zip(block.offsets, block.sizes, strict=True)):
        chunks = [c for c in chunks if start - c.sizes[dim] < c.offsets[dim] < start + size]
    reads = []
    for chunk in chunks:
        source, target, sizes = [], [], []
        spans = zip(chunk.offsets, chunk.sizes, block.offsets, block.sizes, strict=True)
        for chunk_start, chunk_size, block_start, block_size in spans:
            start = max(chunk_start, block_start)
            source.append(start - chunk_start)
            target.append(start - block_start)
            sizes.append(min(chunk_start + chunk_size, block_start + block_size) - start)
        if all(size > 0 for size in sizes):
            reads.append(Read(chunk.rank, tuple(source), tuple(target), tuple(sizes)))
    one_per_file = len({read.rank for read in reads}) == len(reads)  # a file has a key only once
    return reads if one_per_file and _fill_exactly(reads, block.sizes) else None


def _fill_exactly(reads: list[Read], sizes: tuple[int, ...]) -> bool:
    """Returns whether the reads cover a block of shape `sizes` with no hole and no overlap.

    Comparing volumes would let a part that is stored twice hide a hole of the same size. So this
    gives the corners of each box alternating signs. Where boxes meet, their corners cancel, and
    only an exact filling leaves the corners of the block and no others.
    """
    if 0 in sizes:
        return True
    # Each dimension doubles the corners, and one that no read divides tells nothing.
    dims = [dim for dim, size in enumerate(sizes) if any(r.sizes[dim] != size for r in reads)]
    signs = [math.prod(sides) for sides in product((1, -1), repeat=len(dims))]
    boxes = [(1, read.target, read.sizes) for read in reads] + [(-1, (0,) * len(sizes), sizes)]
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, starts, lengths in boxes:
        ends = [(starts[dim], starts[dim] + lengths[dim]) for dim in dims]
        for corner, sign in zip(product(*ends), signs, strict=True):
            corners[corner] += weight * sign
    return not any(corners.values())
