"""Fused AdamW on each rank's own shards, whatever meshes the parameters are on."""

import torch
from torch.optim.adamw import adamw

from ..parallel.sharding import local_shard
from .update_rule import Update, UpdateRule, local_gradients


class AdamW(UpdateRule):
    """The kernel divides and skips as it reads the gradients, which saves a pass over them."""

    moment_names = ("exp_avg", "exp_avg_sq")

    def step(self, update: Update) -> None:
        gradients, divisor = local_gradients(self.parameters), update.divisor
        if any(gradient.dtype == torch.float64 for gradient in gradients.values()):
            for gradient in gradients.values():  # the fused kernel would divide in fp32
                gradient.div_(divisor)
            divisor = torch.ones_like(divisor)
        for decayed in (True, False):
            names = [name for name, shard in gradients.items() if (shard.ndim > 1) == decayed]
            adamw(
                [local_shard(self.parameters[name]) for name in names],
                [gradients[name] for name in names],
                [local_shard(self.moments[f"exp_avg.{name}"]) for name in names],
                [local_shard(self.moments[f"exp_avg_sq.{name}"]) for name in names],
                [],
                list(update.earlier_updates.float().repeat(len(names))),
                fused=True,
                grad_scale=divisor.float(),
                found_inf=update.skip.float(),
                amsgrad=False,
                beta1=self.config.betas[0],
                beta2=self.config.betas[1],
                lr=update.lr,
                weight_decay=self.config.weight_decay if decayed else 0.0,
                eps=self.config.eps,
                maximize=False,
            )
