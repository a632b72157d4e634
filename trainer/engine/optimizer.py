"""Fused AdamW on each rank's own shards, whatever meshes the parameters are on."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from ..parallel.sharding import local_shard
from .config import OptimizerConfig


class AdamW:
    """AdamW whose only state is the two moments. The caller counts the updates."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], config: OptimizerConfig) -> None:
        self.config = config
        self._parameters = {name: p for name, p in parameters.items() if p.requires_grad}
        self.moments = {
            f"{moment}.{name}": torch.zeros_like(parameter, requires_grad=False)
            for moment in ("exp_avg", "exp_avg_sq")
            for name, parameter in self._parameters.items()
        }

    @torch.no_grad()
    def gradients(self) -> dict[str, Tensor]:
        """Returns this rank's shard of each gradient, by parameter name.

        Empty shards are left out. Some ranks get one when a parameter is smaller than the mesh.
        """
        shards = {n: local_shard(p.grad) for n, p in self._parameters.items() if p.grad is not None}
        return {name: shard for name, shard in shards.items() if shard.numel()}

    def clear_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def update(self, earlier_updates: Tensor, lr: float, divisor: Tensor, skip: Tensor) -> None:
        """Takes one step with the gradients divided by `divisor`, unless `skip` is true.

        `earlier_updates` counts those that were made, for the bias correction. The tensors are on
        the device, so the host does not wait to read them.
        """
        gradients = self.gradients()
        if any(gradient.dtype == torch.float64 for gradient in gradients.values()):
            for gradient in gradients.values():  # the fused kernel would divide in fp32
                gradient.div_(divisor)
            divisor = torch.ones_like(divisor)
        for decayed in (True, False):
            names = [name for name, shard in gradients.items() if (shard.ndim > 1) == decayed]
            adamw(
                [local_shard(self._parameters[name]) for name in names],
                [gradients[name] for name in names],
                [local_shard(self.moments[f"exp_avg.{name}"]) for name in names],
                [local_shard(self.moments[f"exp_avg_sq.{name}"]) for name in names],
                [],
                list(earlier_updates.float().repeat(len(names))),
                fused=True,
                grad_scale=divisor.float(),
                found_inf=skip.float(),
                amsgrad=False,
                beta1=self.config.betas[0],
                beta2=self.config.betas[1],
                lr=lr,
                weight_decay=self.config.weight_decay if decayed else 0.0,
                eps=self.config.eps,
                maximize=False,
            )
