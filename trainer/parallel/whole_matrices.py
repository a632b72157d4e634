"""Applies a function to whole matrices that are sharded over the ranks, each on one rank only.

In each round of `matrix_schedule.py`, the ranks send their shards to each matrix's owner, which
sends the parts of the result back. A rank packs all that it has for another into one message. The
messages are point-to-point, as an all-to-all would need its own copy of a part for each replica.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from ...checkpointing.index import local_blocks
from ..devices import release_memory
from .matrix_schedule import Matrix, schedule
from .world import World

ByRank = Mapping[int, list[Tensor]]


class WholeMatrices:
    def __init__(self, parameters: Mapping[str, Tensor], world: World, dtype: torch.dtype) -> None:
        """Each parameter is a matrix or a stack of them. They are sent and worked on in `dtype`."""
        self._world, self._dtype = world, dtype
        self._blocks = local_blocks(parameters)

    @cached_property
    def _rounds(self) -> list[list[Matrix]]:
        """The matrices that this rank has a part of. Found at first use, as all ranks must meet."""
        rounds, me = schedule(self._world.gather(self._blocks)), self._world.rank
        if self._world.size > 1:
            release_memory()  # NCCL allocates for each new peer, and cannot use torch's cache
        return [[matrix for matrix in each if me in matrix.split.part_of] for each in rounds]

    def replace(self, shards: Mapping[str, Tensor], function: Callable[[Tensor], Tensor]) -> None:
        """Overwrites each shard with its part of `function` of the whole matrix.

        `shards` are shaped like this rank's shards of the parameters, and a missing one counts as
        zeros. `function` takes and returns `[count, rows, columns]`. Every rank must call this.
        """
        for matrices in self._rounds:
            self._run_round(matrices, shards, function)

    def _run_round(
        self,
        matrices: Sequence[Matrix],
        shards: Mapping[str, Tensor],
        function: Callable[[Tensor], Tensor],
    ) -> None:
        me, by_shape = self._world.rank, defaultdict(list)
        outgoing, returning = defaultdict(list), defaultdict(list)
        for matrix in matrices:
            returning[matrix.owner].append(mine := self._my_part(matrix, shards))
            if matrix.split.part_of[me].sender_to(matrix.owner) == me:
                outgoing[matrix.owner].append(mine)
            if matrix.owner == me:
                by_shape[matrix.split.shape].append(matrix)
        stacks = {shape: self._empty(len(alike), *shape) for shape, alike in by_shape.items()}
        wholes = {m: w for s, ms in by_shape.items() for m, w in zip(ms, stacks[s], strict=True)}
        incoming, results = defaultdict(list), defaultdict(list)
        for matrix in (matrix for matrix in matrices if matrix.owner == me):
            for part in matrix.split.parts:
                incoming[part.sender_to(me)].append(view := wholes[matrix][part.rows, part.columns])
                for rank in part.ranks:
                    results[rank].append(view)

        self._swap(outgoing, incoming)
        for stack in stacks.values():
            stack.copy_(function(stack))
        self._swap(results, returning)

    def _my_part(self, matrix: Matrix, shards: Mapping[str, Tensor]) -> Tensor:
        block = self._blocks[matrix.name]
        if (shard := shards.get(matrix.name)) is None:  # the other ranks still expect a message
            return self._empty(*block.sizes[-2:]).zero_()
        return shard if matrix.expert is None else shard[matrix.expert - block.offsets[0]]

    def _swap(self, sources: ByRank, destinations: ByRank) -> None:
        """Copies this rank's `sources[r]` into what rank `r` gives as `destinations[this rank]`."""
        me, operations = self._world.rank, []
        packed: dict[tuple[int, ...], Tensor] = {}  # replicas are all sent the same buffer
        for rank, tensors in sources.items():
            if rank != me:
                if (key := tuple(map(id, tensors))) not in packed:
                    packed[key], views = self._buffer_for(tensors)
                    _copy(tensors, views)
                operations.append(dist.P2POp(dist.isend, packed[key], rank))
        arrived = {me: sources.get(me, [])}
        for rank, tensors in destinations.items():
            if rank != me:
                buffer, arrived[rank] = self._buffer_for(tensors)
                operations.append(dist.P2POp(dist.irecv, buffer, rank))
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        for rank, tensors in destinations.items():
            _copy(arrived[rank], tensors)

    def _buffer_for(self, tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Returns one flat buffer, and a view of it in the shape of each tensor."""
        sizes = [tensor.numel() for tensor in tensors]
        buffer = self._empty(sum(sizes))
        return buffer, [v.view(t.shape) for v, t in zip(buffer.split(sizes), tensors, strict=True)]

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._world.device.location)


def _copy(sources: list[Tensor], destinations: list[Tensor]) -> None:
    for source, destination in zip(sources, destinations, strict=True):
        destination.copy_(source)
