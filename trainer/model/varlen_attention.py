"""Attention by FlashAttention's variable-length kernel, which needs no mask between documents."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from ..devices.tiled_attention import gradient_of_sinks, with_more_scores
from ..torch_internals import varlen_attention_backward
from .document_bounds import DocumentBounds, Launch

_VARLEN_GROUPS_QUERIES = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in 2.11
_GROUPING: dict[str, Any] = {"enable_gqa": True} if _VARLEN_GROUPS_QUERIES else {}


def attend_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: DocumentBounds,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    """The tensors are `[rows, tokens, heads, dim]`. Under CP, keys and values are whole rows'."""
    options: dict[str, Any] = {"scale": scale}
    options["window_size"] = (bounds.window - 1 if bounds.window else -1, 0)
    flat = [x.flatten(0, 1).contiguous() for x in (query, key, value)]

    def run(launch: Launch, tokens: slice | None) -> Tensor:
        q, k, v = flat if tokens is None else (x[tokens] for x in flat)
        if launch.key_index is not None:
            k, v = (x.index_select(0, launch.key_index) for x in flat[1:])
        if not _VARLEN_GROUPS_QUERIES:
            k, v = (_ungroup(x, q.shape[1]) for x in (k, v))
        if sinks is None:
            output = _flash(q, k, v, *_sizes(launch), **options)
        else:
            output = _WithSinks.apply(q, k, v, sinks, launch, options)  # type: ignore[no-untyped-call]
        assert isinstance(output, Tensor)
        return output

    if len(bounds.launches) == 1:  # the usual case needs no copy
        return run(bounds.launches[0], None).view(query.shape)
    parts, start = [], 0
    for launch in bounds.launches:
        parts.append(run(launch, slice(start, start + launch.tokens)))
        start += launch.tokens
    return torch.cat(parts).view(query.shape)


class _WithSinks(torch.autograd.Function):
    """The kernel knows nothing of sinks, but the log of each softmax's sum is enough to add one.

    Its backward pass computes the weights from the log-sums that it is given. So given those that
    include the sinks, it returns the gradients of attention with sinks.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, launch: Launch, options: Any
    ) -> Tensor:
        output, log_sums = _flash(
            q, k, v, *_sizes(launch), return_aux=AuxRequest(lse=True), **options
        )
        output, log_sums = with_more_scores(output, log_sums.T, sinks)
        # A copy, as compiled torch 2.11 loses the gradient of a result that is also an earlier one.
        output = output.to(v.dtype, memory_format=torch.contiguous_format, copy=True)
        ctx.save_for_backward(q, k, v, sinks, output, log_sums)
        ctx.launch, ctx.options = launch, options
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, output, log_sums = ctx.saved_tensors
        tensors = gradient.contiguous(), q, k, v, output, log_sums.T.contiguous()
        of_inputs = varlen_attention_backward(*tensors, *_sizes(ctx.launch), **ctx.options)
        return *of_inputs, gradient_of_sinks(sinks, gradient, output, log_sums), None, None


def _flash(*arguments: Any, **options: Any) -> Any:
    return varlen_attn(*arguments, **(options | _GROUPING))


def _sizes(launch: Launch) -> tuple[Tensor, Tensor, int, int]:
    queries, keys = launch.queries, launch.keys
    return queries.offsets, keys.offsets, queries.longest.shape[0], keys.longest.shape[0]


def _ungroup(shared: Tensor, heads: int) -> Tensor:
    return shared.unsqueeze(2).expand(-1, -1, heads // shared.shape[1], -1).flatten(1, 2)
