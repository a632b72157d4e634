"""Decides which one rank works on each whole matrix, and in which round.

A matrix's *owner* is the least busy of the ranks that hold a part of it, so an expert that is whole
on one rank is never sent. The matrices are taken in rounds, which bound the memory of the buffers.
This is arithmetic on shapes, so every rank reaches the same schedule by itself.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...checkpointing.index import LocalBlock

# The most values that a rank has in one round, unless a single matrix gives it more.
OWNED_PER_ROUND = 2**25  # in whole matrices
HELD_PER_ROUND = 2**29  # in its shards of all the round's matrices


class Part(NamedTuple):
    """A rectangle of a matrix, and the ranks that each hold a copy of it."""

    rows: slice
    columns: slice
    ranks: list[int]

    @property
    def size(self) -> int:
        return int((self.rows.stop - self.rows.start) * (self.columns.stop - self.columns.start))

    def sender_to(self, owner: int) -> int:
        """Returns the copy that is nearest in rank, and so most likely on the owner's node."""
        return min(self.ranks, key=lambda rank: abs(rank - owner))


@dataclass(frozen=True, eq=False)
class Split:
    """How a matrix is divided among the ranks. All that are divided alike share one `Split`."""

    shape: tuple[int, int]
    parts: list[Part]

    @cached_property
    def part_of(self) -> dict[int, Part]:
        return {rank: part for part in self.parts for rank in part.ranks}

    @cached_property
    def holders(self) -> NDArray[np.int64]:
        return np.array(list(self.part_of))

    @cached_property
    def held(self) -> NDArray[np.int64]:
        """How many values each of `holders` has."""
        return np.array([part.size for part in self.part_of.values()])

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def cost(self) -> int:
        """The multiplications in one Newton-Schulz iteration."""
        short, long = sorted(self.shape)
        return short * short * (2 * long + short)


class Matrix(NamedTuple):
    name: str  # of its parameter
    expert: int | None  # its index, if the parameter is a stack of matrices
    split: Split
    owner: int


@dataclass
class _Round:
    owned: NDArray[np.int64]  # values, by rank
    held: NDArray[np.int64]
    matrices: list[Matrix] = field(default_factory=list)

    def has_room(self, split: Split, owner: int) -> bool:
        if self.owned[owner] and self.owned[owner] + split.size > OWNED_PER_ROUND:
            return False
        held = self.held[split.holders]
        return bool(((held == 0) | (held + split.held <= HELD_PER_ROUND)).all())


def schedule(blocks: Sequence[Mapping[str, LocalBlock]]) -> list[list[Matrix]]:
    """Returns the matrices of each round, given each rank's block of each of its parameters."""
    load, rounds = np.zeros(len(blocks)), list[_Round]()
    # The dearest come first, so that the cheap ones can even out the load.
    for name, expert, split in sorted(_matrices(blocks), key=lambda matrix: -matrix[2].cost):
        owner = int(split.holders[load[split.holders].argmin()])
        load[owner] += split.cost
        if not (chosen := next((r for r in rounds if r.has_room(split, owner)), None)):
            rounds.append(chosen := _Round(*np.zeros((2, len(blocks)), dtype=np.int64)))
        chosen.owned[owner] += split.size
        chosen.held[split.holders] += split.held
        chosen.matrices.append(Matrix(name, expert, split, owner))
    return [each.matrices for each in rounds]


def _matrices(
    blocks: Sequence[Mapping[str, LocalBlock]],
) -> Iterator[tuple[str, int | None, Split]]:
    by_name: dict[str, list[tuple[int, LocalBlock]]] = defaultdict(list)
    for rank, named in enumerate(blocks):
        for name, block in named.items():
            if all(block.sizes):
                by_name[name].append((rank, block))
    known: dict[object, dict[int | None, Split]] = {}  # as most layers are divided alike
    for name, holders in by_name.items():
        if (case := tuple(holders)) not in known:
            known[case] = _splits(holders)
        for expert, split in known[case].items():
            yield name, expert, split


def _splits(holders: list[tuple[int, LocalBlock]]) -> dict[int | None, Split]:
    """Returns the split of one parameter's matrix, or of each matrix in its stack."""
    if len(holders[0][1].shape) == 2:
        return {None: _split(holders)}
    by_experts = defaultdict(list)
    for rank, block in holders:
        by_experts[range(block.offsets[0], block.offsets[0] + block.sizes[0])].append((rank, block))
    splits = {experts: _split(some) for experts, some in by_experts.items()}
    return {expert: split for experts, split in splits.items() for expert in experts}


def _split(holders: list[tuple[int, LocalBlock]]) -> Split:
    copies = defaultdict(list)
    for rank, block in holders:
        copies[block.offsets[-2:]].append(rank)
    rows, columns = (_end_to_end({b.offsets[d]: b.sizes[d] for _, b in holders}) for d in (-2, -1))
    parts = [Part(rows[row], columns[column], ranks) for (row, column), ranks in copies.items()]
    *_, height, width = holders[0][1].shape
    assert sum(part.size for part in parts) == height * width, "the shards must tile the matrix"
    return Split((height, width), parts)


def _end_to_end(sizes: dict[int, int]) -> dict[int, slice]:
    """Places shards one after another, in the order of their offsets, which are the keys.

    That is where they lie, unless TP interleaves them. The owner then sees the rows or columns in
    another order, and orthogonalising gives the same values in that order.
    """
    offsets = sorted(sizes)
    ends = accumulate(sizes[offset] for offset in offsets)
    return {o: slice(end - sizes[o], end) for o, end in zip(offsets, ends, strict=True)}
