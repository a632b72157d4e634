"""Finds the experts of a transformers model, and makes them run in any precision and size.

transformers keeps a layer's experts in one module, with their weights stacked on dimension 0. It
is called with the tokens, the experts that the router chose for each, and those experts' weights.
That structure is what is looked for here, so no family is named.
"""

import inspect
import re
from itertools import chain
from types import MethodType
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

    It adds no parameter or module, and changes no value.
    """
    for module in lm.modules():
        # transformers wraps the `forward` of those experts that have several kernels.
        if takes_choices(module) and hasattr(type(module).forward, "__wrapped__"):
            # A method, as torch.compile would compile each layer anew for a callable object.
            module.forward = MethodType(_run_experts, module)
        if isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict):
            module.register_forward_hook(_using_every_expert)


def _is_stacked(module: Any) -> bool:
    tensors = list(chain(module.parameters(), module.buffers()))
    own = list(module.parameters(recurse=False))
    return 0 < len(own) == len(tensors) and all(t.shape[:1] == (module.num_experts,) for t in own)


def _run_experts(experts: nn.Module, hidden: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    """Runs transformers' grouped matmuls where they work, and otherwise its loop over experts.

    They refuse float64 and rows that are not aligned. They also ignore autocast, so with fp32
    weights they would be slower, and round differently, than under FSDP.
    """
    # Read as attributes, since EP puts this rank's part of each weight there.
    own = experts.named_parameters(recurse=False)
    weights = {name: getattr(experts, name) for name, weight in own if weight.ndim == 3}
    if torch.is_autocast_enabled(device := hidden.device.type):
        weights = {name: w.to(torch.get_autocast_dtype(device)) for name, w in weights.items()}
    can_group = all(
        weight.dtype != torch.float64 and size * weight.element_size() % _ALIGNMENT == 0
        for weight in weights.values()
        for size in weight.shape[1:]
    )
    grouped: Any = type(experts).forward
    kernel = grouped if can_group else grouped.__wrapped__
    output: Tensor = kernel(_WithWeights(experts, weights), hidden, *routing, **named)
    return output


class _WithWeights:
    """Stands for a module, with other tensors in the place of some of its parameters."""

    def __init__(self, module: nn.Module, weights: dict[str, Tensor]) -> None:
        self._module, self._weights = module, weights

    def __getattr__(self, name: str) -> Any:
        return self._weights[name] if name in self._weights else getattr(self._module, name)


def _using_every_expert(block: Any, args: Any, result: Any) -> Any:
    """Gives a zero gradient to each expert that is a module of its own and was sent no token.

    FSDP needs gradients for the same parameters on every rank. AdamW, too, would skip an expert
    without one, and so update it differently on one process than on several.
    """
    trained = [p for p in block.experts.parameters() if p.requires_grad]
    if not (trained and torch.is_grad_enabled()):
        return result
    output = result[0] if isinstance(result, tuple) else result
    output = output + torch.cat([p.flatten()[:0] for p in trained]).sum().to(output.dtype)
    return (output, *result[1:]) if isinstance(result, tuple) else output
