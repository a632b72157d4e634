"""Finds the experts of a transformers model."""

import inspect
from typing import Any

from torch import nn


def expert_modules(model: nn.Module) -> list[nn.Module]:
    """Returns the modules that each hold one layer's experts, stacked on dimension 0."""
    return [module for module in model.modules() if _is_stacked(module)]


def expert_limits(lm: Any) -> tuple[int | None, str | None]:
    """Returns the experts in each layer, and why EP is impossible if it is."""
    found = expert_modules(lm)
    return (found[0].num_experts, None) if found else (None, "the model has no experts")


def _is_stacked(module: nn.Module) -> bool:
    count = getattr(module, "num_experts", None)
    weights = list(module.parameters(recurse=False))
    return (
        any(weight.ndim == 3 for weight in weights)
        and all(weight.shape[0] == count for weight in weights)
        and len(inspect.signature(module.forward).parameters) == 3
    )
