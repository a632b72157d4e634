"""Splits each row's tokens among ranks (context parallelism, CP).

Every layer but attention treats each token by itself, so a rank can run it on any tokens it likes.
Attention keeps its own queries, and gathers the keys and values of the whole row from the others.

A late token attends to more keys than an early one. So a row is cut into twice as many chunks as
there are ranks, and each rank takes one from the front and its mirror image from the back:

    chunk   0  1  2  3  4  5
    rank    0  1  2  2  1  0

Each rank then has the same number of tokens and, if one document fills the row, of scores too. In
a packed row the work rises and falls with each document, so the same pattern may be repeated over
two or four *folds* of the row, if that shares the work more evenly.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

CHUNKS_PER_RANK = 2  # in each fold
# More folds mean more and smaller kernel calls, and on a GPU more copies of the keys.
_FOLDS, _SHORTEST_CHUNK, _EVEN_ENOUGH = (2, 4), 64, 1.1

# torch 2.13 renamed these, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class RowSplit:
    """Which tokens of each row this rank runs. Its methods take `[rows, tokens, ...]`."""

    group: dist.ProcessGroup
    rank: int  # in `group`
    size: int
    folds: int = 1

    def balanced_for(self, positions: Tensor) -> "RowSplit":
        """Returns the split with the fewest folds that share these whole rows' work evenly."""
        work, best = (positions + 1).sum(0), self  # a token attends to its position + 1 keys

        def busiest(split: RowSplit) -> float:
            shares = (replace(split, rank=r).take(work[None]).sum() for r in range(self.size))
            return float(max(shares) * self.size / work.sum())

        for folds in _FOLDS:
            length, spare = divmod(len(work), folds * CHUNKS_PER_RANK * self.size)
            if spare or length < _SHORTEST_CHUNK or busiest(best) <= _EVEN_ENOUGH:
                break
            best = min(best, replace(self, folds=folds), key=busiest)
        return best

    def spans(self, width: int) -> list[tuple[int, int]]:
        """Returns where each of this rank's chunks starts and ends in a whole row."""
        length, spare = divmod(width, self.folds * CHUNKS_PER_RANK * self.size)
        assert not spare, "the engine pads a row until it divides into chunks"
        fold = width // self.folds
        starts = self.rank * length, fold - (self.rank + 1) * length
        return [(at + s, at + s + length) for at in range(0, width, fold) for s in starts]

    def take(self, whole: Tensor) -> Tensor:
        """Returns this rank's tokens of whole rows."""
        return torch.cat([whole[:, start:end] for start, end in self.spans(whole.shape[1])], dim=1)

    def gather(self, mine: Tensor) -> Tensor:
        """Returns the whole rows, undoing `take`. Each CP rank must call this.

        In the backward pass, a rank gets the sum of all ranks' gradients for its own tokens.
        """
        by_rank = _AllGather.apply(mine, self.group, self.size)  # type: ignore[no-untyped-call]
        chunks = by_rank.unflatten(1, (self.folds, CHUNKS_PER_RANK, -1))
        front, back = chunks.unflatten(0, (self.size, -1)).unbind(3)
        return torch.cat([*front.unbind(), *back.unbind()[::-1]], dim=2).flatten(1, 2)

    def sum(self, tensor: Tensor) -> Tensor:
        """Returns the sum over the CP ranks, with no gradient. Each of them must call this."""
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total


class _AllGather(torch.autograd.Function):
    """Joins the ranks' tensors along their first dimension."""

    @staticmethod
    def forward(ctx: Any, mine: Tensor, group: dist.ProcessGroup, size: int) -> Tensor:
        ctx.group, ctx.shape = group, mine.shape
        joined = mine.new_empty(size * len(mine), *mine.shape[1:])
        _all_gather(joined, mine.contiguous(), group=group)
        return joined.clone()  # compiled torch 2.11 loses the gradient of a result filled in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        mine = gradient.new_empty(ctx.shape)
        _reduce_scatter(mine, gradient.contiguous(), group=ctx.group)
        return mine, None, None
