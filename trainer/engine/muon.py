"""Muon: steps each matrix along its momentum, with all the singular values made about equal.

A few directions dominate a matrix's gradient. Orthogonalising it gives the rare ones as large a
step, so each update teaches more. The momentum and the weights stay sharded. Only orthogonalising
needs a whole matrix, and `WholeMatrices` has one rank do that.

The arithmetic is that of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, which itself takes
neither shards nor stacks of matrices, always works in bf16, and cannot skip on the device.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..parallel.sharding import ShardedModel, local_shard
from ..parallel.whole_matrices import WholeMatrices
from .config import OptimizerConfig
from .update_rule import Update, UpdateRule, local_gradients

MOMENTUM = 0.95
ADAMW_RMS = 0.2  # the typical size of an element of AdamW's update, which Muon's is scaled to
# Each iteration turns a singular value s into a·s + b·s³ + c·s⁵. Small values grow fast, and in
# exchange they end between about 0.7 and 1.2, and not at 1.
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_SMALLEST_NORM = 1e-7  # so that a matrix of zeros stays so


class Muon(UpdateRule):
    moment_names = ("momentum_buffer",)

    def __init__(self, model: ShardedModel, names: Iterable[str], config: OptimizerConfig) -> None:
        super().__init__(model, names, config)
        self._momentum = MOMENTUM if config.momentum is None else config.momentum
        # In the run's compute dtype: bf16 is precise enough, but slow where it is only emulated.
        self._whole = WholeMatrices(self.parameters, model.mesh.world, model.stages[0].dtype)

    def step(self, update: Update) -> None:
        directions = local_gradients(self.parameters)  # each is overwritten, to need no copy
        for name, gradient in directions.items():
            average = local_shard(self.moments[f"momentum_buffer.{name}"])
            # Averaging the momentum with itself leaves it as it is, whatever the gradient held.
            torch.where(update.skip, average, gradient.div_(update.divisor), out=gradient)
            average.lerp_(gradient, 1 - self._momentum)
            gradient.lerp_(average, self._momentum)  # Nesterov's look-ahead
        self._whole.replace(directions, orthogonalise)
        lr = update.lr * (~update.skip).double()
        decay = 1 - lr * self.config.weight_decay
        for name, direction in directions.items():
            parameter = self.parameters[name]
            # An orthogonal matrix has elements of size 1 / sqrt(its longer side).
            scale = ADAMW_RMS * math.sqrt(max(parameter.shape[-2:]))
            local_shard(parameter).mul_(decay).addcmul_(direction, lr, value=-scale)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Runs the Newton-Schulz iteration on each of `[count, rows, columns]`, and overwrites them."""
    a, b, c = _COEFFICIENTS
    # The norm is at least the largest singular value, which must start at 1 or less.
    norms = torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=_SMALLEST_NORM)
    x, tall = matrices.div_(norms), matrices.shape[1] > matrices.shape[2]
    spare, side = torch.empty_like(x), min(x.shape[1:])
    gram, polynomial = x.new_empty(2, len(x), side, side)
    for _ in range(_ITERATIONS):
        torch.bmm(*((x.mT, x) if tall else (x, x.mT)), out=gram)
        torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=polynomial)
        factors = (x, polynomial) if tall else (polynomial, x)
        x, spare = torch.baddbmm(x, *factors, beta=a, out=spare), x
    return x
