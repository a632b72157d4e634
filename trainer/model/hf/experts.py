"""Finds the experts of a transformers model, and makes them run in any precision and size.

transformers keeps a layer's experts in one module, with their weights stacked on dimension 0. It
is called with the tokens, the experts that the router chose for each, and those experts' weights.
That structure is what is looked for here, so no family is named.
"""

import inspect
import re
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

_CHOICES = re.compile("index|indices|experts")  # in the name of `forward`'s second argument
_ALIGNMENT = 16  # a grouped matmul needs each row of a matrix to be a multiple of this many bytes


def takes_choices(module: nn.Module) -> bool:
    """Whether `module` runs a layer's experts, given which of them each token goes to."""
    if not isinstance(getattr(module, "num_experts", None), int):
        return False
    arguments = list(inspect.signature(type(module).forward).parameters)
    return len(arguments) == 4 and bool(_CHOICES.search(arguments[2]))


def expert_modules(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that each hold one layer's experts, stacked on dimension 0."""
    return [module for module in model.modules() if takes_choices(module) and _is_stacked(module)]


def expert_limits(lm: Any) -> tuple[int | None, str | None]:
    """Returns the number of experts in each layer, and why EP is impossible if it is."""
    stacked = expert_modules(lm)
    for name, module in lm.named_modules():
        is_experts = takes_choices(module) or name.endswith(".experts")
        if is_experts and module not in stacked:
            return None, (
                f"{name} ({type(module).__name__}) does not both stack all its weights by expert "
                "and take each token's choice of experts"
            )
    counts = {len(next(module.parameters())) for module in stacked}
    if len(counts) > 1:
        return None, f"its layers have different numbers of experts: {sorted(counts)}"
    return (counts.pop(), None) if counts else (None, "the model has no experts")


def prepare_experts(lm: Any) -> None:
    """Makes the experts run in every precision and size, and each get a gradient in every step.

    It adds no parameter or module, and calling it again changes nothing.
    """
    for module in lm.modules():
        if takes_choices(module) and hasattr(type(module).forward, "__wrapped__"):
            module.forward = _ExpertsKernel(module)  # it has several kernels to choose from
        is_list = isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict)
        if is_list and not isinstance(module.forward, _UsingEveryExpert):
            module.forward = _UsingEveryExpert(module)


def _is_stacked(module: Any) -> bool:
    tensors = list(chain(module.parameters(), module.buffers()))
    own = list(module.parameters(recurse=False))
    return 0 < len(own) == len(tensors) and all(t.shape[:1] == (module.num_experts,) for t in own)


class _ExpertsKernel:
    """Runs transformers' grouped matmuls where they work, and otherwise its loop over experts.

    They refuse float64 and rows that are not aligned. They also ignore autocast, so with fp32
    weights they would be slower, and round differently, than under FSDP.
    """

    def __init__(self, experts: nn.Module) -> None:
        self.experts = experts
        self.matrices = [name for name, p in experts.named_parameters(recurse=False) if p.ndim == 3]
        self.grouped: Callable[..., Tensor] = type(experts).forward
        self.loop: Callable[..., Tensor] = inspect.unwrap(self.grouped)

    def __call__(self, hidden: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        weights = {name: getattr(self.experts, name) for name in self.matrices}
        if torch.is_autocast_enabled(device := hidden.device.type):
            weights = {name: w.to(torch.get_autocast_dtype(device)) for name, w in weights.items()}
        can_group = all(
            weight.dtype != torch.float64 and size * weight.element_size() % _ALIGNMENT == 0
            for weight in weights.values()
            for size in weight.shape[1:]
        )
        kernel = self.grouped if can_group else self.loop
        return kernel(_WithWeights(self.experts, weights), hidden, *routing, **named)


class _WithWeights:
    """Stands for a module, with other tensors in the place of some of its parameters."""

    def __init__(self, module: nn.Module, weights: dict[str, Tensor]) -> None:
        self._module, self._weights = module, weights

    def __getattr__(self, name: str) -> Any:
        return self._weights[name] if name in self._weights else getattr(self._module, name)


class _UsingEveryExpert:
    """Gives a zero gradient to each expert that is a module of its own and was sent no token.

    FSDP needs gradients for the same parameters on every rank. AdamW, too, would skip an expert
    without one, and so update it differently on one process than on several.
    """

    def __init__(self, block: Any) -> None:
        self.block = block

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = type(self.block).forward(self.block, *args, **kwargs)
        trained = [p for p in self.block.experts.parameters() if p.requires_grad]
        if not (trained and torch.is_grad_enabled()):
            return result
        output = result[0] if isinstance(result, tuple) else result
        output = output + torch.cat([p.flatten()[:0] for p in trained]).sum().to(output.dtype)
        return (output, *result[1:]) if isinstance(result, tuple) else output
