"""A tensor that is still in its files, and is read when it is indexed.

A rank asks for its own block of each weight, so it never has to hold the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType

import torch
from torch import Tensor

Block = tuple[slice, ...]


@dataclass(frozen=True)
class LazyTensor:
    """Index it with a tuple of slices for one block, or with `...` for all of it.

    The result may be a view of a mapped file, so copy it before changing it.
    """

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Block], Tensor]  # is given one slice for each dimension

    def __getitem__(self, block: Block | EllipsisType) -> Tensor:
        given = () if block is ... else block
        return self.read(given + (slice(None),) * (len(self.shape) - len(given)))

    def blank(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


def stacked(shape: torch.Size, dtype: torch.dtype, read_one: Callable[[int], Tensor]) -> LazyTensor:
    """Returns a stack, such as a layer's experts, whose members are read one at a time."""

    def read(block: Block) -> Tensor:
        value = torch.empty(torch.empty(shape, device="meta")[block].shape, dtype=dtype)
        for row, member in zip(value, range(shape[0])[block[0]], strict=True):
            row.copy_(read_one(member)[block[1:]])
        return value

    return LazyTensor(shape, dtype, read)
