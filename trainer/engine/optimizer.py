"""Turns a step's summed gradients into an update of each group of parameters.

The optimizer works out, once for all groups, what the gradients are divided by to average and clip
them, and passes on whether the update is skipped. Each group then has its own `UpdateRule`.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..errors import RunError
from ..model.hidden_matrices import hidden_matrices
from ..model.spec import ModelSpec
from ..parallel.sharding import ShardedModel
from .adamw import AdamW
from .config import OptimizerConfig
from .muon import Muon
from .update_rule import Update, UpdateRule, local_gradients

ParameterGroups = Mapping[type[UpdateRule], list[str]]


def parameter_groups(model: nn.Module, spec: ModelSpec, config: OptimizerConfig) -> ParameterGroups:
    """Returns the names of the trained parameters under each rule. `model` is not yet sharded."""
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if config.name == "adamw":
        return {AdamW: trained}
    hidden = hidden_matrices(model, spec)
    if hidden.isdisjoint(trained):
        raise RunError(
            "optimizer.name: muon is for hidden matrices, such as the weights of linear layers "
            "other than the output head, and none of those is trained; use optimizer.name: adamw"
        )
    return {
        AdamW: [name for name in trained if name not in hidden],
        Muon: [name for name in trained if name in hidden],
    }


class Optimizer:
    """Updates this rank's shards. Its only state is the rules' moments, and it never waits."""

    def __init__(
        self, model: ShardedModel, groups: ParameterGroups, config: OptimizerConfig
    ) -> None:
        self.config, self._model = config, model
        self._parameters = {name: p for name, p in model.parameters.items() if p.requires_grad}
        self._rules = [
            rule(model, [name for name in names if name in self._parameters], config)
            for rule, names in groups.items()
        ]
        self.moments = {name: t for rule in self._rules for name, t in rule.moments.items()}

    def gradients(self) -> dict[str, Tensor]:
        return local_gradients(self._parameters)

    def clear_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def sum_of_squares(self) -> Tensor:
        """Returns this rank's part of the gradient's squared norm, to be summed over all ranks."""
        device, by_copies = self._model.mesh.device, defaultdict(list)
        for name, gradient in self.gradients().items():
            by_copies[self._model.copies(name)].append(gradient)
        squares = torch.zeros((), dtype=torch.float64, device=device.location)
        for copies, gradients in by_copies.items():
            squares += device.sum_of_squares(gradients) / copies
        return squares

    @torch.no_grad()
    def step(
        self, lr: float, targets: Tensor, norm: Tensor, skip: Tensor, earlier_updates: Tensor
    ) -> None:
        """Divides the gradients by `targets`, clips them and updates the weights, unless `skip`.

        `norm` is that of the divided gradient. Every rank must call this, with the same values.
        """
        divisor = targets.clamp(min=1)
        if clip := self.config.grad_clip:
            divisor *= ((norm + 1e-6) / clip).clamp(min=1)
        for rule in self._rules:
            rule.step(Update(lr, divisor, skip, earlier_updates))
        self.clear_gradients()
