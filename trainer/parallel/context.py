"""Splits each row's tokens among ranks (context parallelism, CP)."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class RowSplit:
    """Which tokens of each row this rank runs."""

    group: dist.ProcessGroup

    def sum(self, tensor: Tensor) -> Tensor:
        """Returns the sum over the CP ranks, with no gradient. Each of them must call this."""
        total = tensor.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total
