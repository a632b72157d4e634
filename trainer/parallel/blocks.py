"""Sets how each block of the model runs: its precision, recomputation and compilation.

Recomputation is activation checkpointing: a block's activations are dropped after its forward pass
and computed again in the backward pass, which trades time for memory.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ..devices.tiled_attention import TILED_ATTENTION
from ..torch_internals import ATTENTION_OPERATORS, finish_collectives, side_effects_run_once
from .config import Recompute

# What selective recomputation keeps: the results that cost the most to make again.
_KEPT = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, *ATTENTION_OPERATORS]
_KEPT.append(TILED_ATTENTION)


@dataclass(frozen=True)
class Execution:
    """How the model runs. None of it changes what the model computes, beyond rounding."""

    dtype: torch.dtype = torch.float32
    compile: bool = False
    recompute: Recompute = "none"

    @property
    def master_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)


def wrap_forward(block: nn.Module, execution: Execution) -> None:
    """Makes `block` recompute its activations and run compiled, where `execution` asks for that."""
    # Only `forward` is wrapped: parameters keep their names, and FSDP's hooks stay uncompiled.
    if isinstance(block.forward, _WrappedForward):  # left by an earlier run of the same model
        block.forward = block.forward.__wrapped__
    if execution.compile or execution.recompute != "none":
        block.forward = _WrappedForward(block.forward, execution)


class _WrappedForward:
    def __init__(self, forward: Callable[..., Any], execution: Execution) -> None:
        self.__wrapped__ = forward  # the class's, or one that was patched onto the instance
        if execution.recompute != "none":
            forward = _recomputed(forward, execution.recompute == "selective")
        self._run = _compiled(forward) if execution.compile else forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle of the model gets the plain forward, which then runs its own weights.
        return operator.getitem, ([self.__wrapped__], 0)


def _recomputed(forward: Callable[..., Any], selective: bool) -> Callable[..., Any]:
    options: dict[str, Any] = {"use_reentrant": False}
    if selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _KEPT)

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, **options, **kwargs)

    return recomputed


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # A function that has met two shapes is compiled for any shape, and then rounds differently. So
    # scoring has a function of its own, and its shapes cannot change what training computes.
    def forward_to_score(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    training, scoring = torch.compile(forward), torch.compile(forward_to_score)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = finish_collectives((args, kwargs))
        with side_effects_run_once():  # such as a hook that keeps a router's logits
            return (training if torch.is_grad_enabled() else scoring)(*args, **kwargs)

    return compiled
