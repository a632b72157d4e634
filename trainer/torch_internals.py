"""Every private name of torch in the package, each with the reason that no public one will do.

torch may change any of these without notice. `tests/trainer/test_torch_internals.py` checks what
each one does, so after an upgrade a failure there points at the line to mend here.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
import torch.nn.attention.varlen  # registers the operator that ATTENTION_OPERATORS names
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import RowwiseParallel
from torch.utils._pytree import tree_map_only

T = TypeVar("T")

# A selective checkpointing policy must name the operators that SDPA and `varlen_attn` dispatch to.
ATTENTION_OPERATORS = [
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.torch_attn._varlen_attn.default,
]


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails unless `condition` is true. A Python `assert` would make the host wait for the GPU."""
    torch._assert_async(condition, message)


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """Returns each tensor's 2-norm, computed in a few fused kernels.

    The public `get_total_norm` would also combine the norms in fp32, but heldout sums in float64.
    """
    return list(torch._foreach_norm(tensors))


def onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Computes `left @ right` with oneDNN. For fp32, torch's public matmuls choose MKL."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product


def mark_length_as_varying(tensor: Tensor) -> None:
    """Makes `torch.compile` accept any size of this tensor's first dimension from the first call.

    The public `dynamic=True` would do so for every size of every input, which gives slower kernels.
    """
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """Returns the function that `torch.compile` was given, or None if `function` is not compiled.

    The public `__wrapped__` is set by any decorator, so it cannot identify a compiled function.
    """
    return getattr(function, "_torchdynamo_orig_callable", None)


def finish_collectives(arguments: T) -> T:
    """Replaces each pending result of a TP collective, however nested, with a plain tensor.

    A compiled graph silently drops the gradient of an input that is still pending. The type of such
    an input, `AsyncCollectiveTensor`, has no public name.
    """
    return cast(T, tree_map_only(AsyncCollectiveTensor, Tensor.clone, arguments))


def fake_backend() -> str:
    """Returns the name of a backend whose collectives return at once and reach no other rank.

    Only torch's own test helpers register it.
    """
    import_module("torch.testing._internal.distributed.fake_pg")
    return "fake"


class RowwiseWithForward(RowwiseParallel):
    """Shards a module as `RowwiseParallel` does, and runs `forward(module, x)` in place of its own.

    Overriding `_apply` is the only way to write a TP style.
    """

    def __init__(self, forward: Callable[..., Tensor], **layouts: Any) -> None:
        super().__init__(**layouts)
        self.forward = forward

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.forward = partial(self.forward, module)
        return super()._apply(module, device_mesh)


def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Runs SDPA's CPU kernel. SDPA itself does not return the log of each softmax's sum."""
    output, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, attn_mask=mask, scale=scale
    )
    return output, log_sums


def cpu_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    mask: Tensor | None,
    scale: float,
) -> tuple[Tensor, ...]:
    """Returns the gradients of query, key and value, where the softmax has further scores.

    `output` and `log_sums` include those. Autograd would pass the kernel's own results.
    """
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    inputs = gradient, query, key, value, output, log_sums
    return tuple(backward(*inputs, 0.0, False, attn_mask=mask, scale=scale))


def varlen_attention_backward(
    gradient: Tensor, *arguments: Any, scale: float, window_size: tuple[int, int]
) -> tuple[Tensor, ...]:
    """As `cpu_attention_backward`, for `varlen_attn`, whose log-sums get no gradient.

    `arguments` are query, key, value, output, log-sums, the two offsets and the two maxima.
    """
    causal, no_dropout = window_size == (-1, 0), gradient.new_empty(2, dtype=torch.uint64)
    backward = torch.ops.torch_attn._varlen_attn_backward
    return tuple(backward(gradient, *arguments, causal, no_dropout, scale, list(window_size)))


def side_effects_run_once() -> Any:
    """Returns a context in which a recomputed function that changes Python objects can compile.

    The changes are made in the forward pass only. Otherwise the whole function would run eagerly.
    The setting has no public name.
    """
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
