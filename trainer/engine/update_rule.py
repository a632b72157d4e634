"""What an algorithm such as AdamW must provide to update one group of the parameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..parallel.sharding import ShardedModel, local_shard
from .config import OptimizerConfig


class Update(NamedTuple):
    """What is decided about one update. Its tensors are scalars that the host must not read."""

    lr: float
    divisor: Tensor  # turns the summed gradients into the clipped gradient of the mean loss
    skip: Tensor  # if true, nothing may change, and the gradients may not be finite
    earlier_updates: Tensor  # how many were made, not counting those that were skipped


class UpdateRule(ABC):
    """Updates one group of this rank's parameters, and holds their state.

    The state is sharded as the parameters are, so a checkpoint loads it on any layout. The
    constructor must not communicate, because a rehearsal builds it on one rank alone.
    """

    moment_names: ClassVar[tuple[str, ...]]  # of the tensors that it keeps for each parameter

    def __init__(self, model: ShardedModel, names: Iterable[str], config: OptimizerConfig) -> None:
        self.config = config
        self.parameters = {name: model.parameters[name] for name in names}
        self.moments = {
            f"{moment}.{name}": torch.zeros_like(parameter, requires_grad=False)
            for moment in self.moment_names
            for name, parameter in self.parameters.items()
        }

    @abstractmethod
    def step(self, update: Update) -> None:
        """Makes the update, and may overwrite the gradients. Every rank must call this."""


@torch.no_grad()
def local_gradients(parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
    """Returns this rank's shard of each gradient, by parameter name.

    Empty shards are left out. Some ranks get one when a parameter is smaller than the mesh.
    """
    shards = {name: local_shard(p.grad) for name, p in parameters.items() if p.grad is not None}
    return {name: shard for name, shard in shards.items() if shard.numel()}
