"""Attention with an explicit mask, and the ways in which model families vary its scores."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class AttentionOptions(NamedTuple):
    window: int | None = None  # how many tokens a query sees, counting itself
    scale: float | None = None  # by default 1 / sqrt(head_dim)
    softcap: float | None = None  # a score s becomes softcap * tanh(s / softcap)
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, which has no value
    dropout: float = 0.0  # on the attention weights


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Additive, because SDPA would convert a boolean mask again in every layer."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)


def attend_masked(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions
) -> Tensor:
    """The tensors are `[rows, heads, tokens, head_dim]`. `mask` must already hold the window."""
    if not options.softcap:
        grouped = query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, scale=options.scale, enable_gqa=grouped
        )
    scores = query @ key.mT * (options.scale or query.shape[-1] ** -0.5)
    scores = (scores / options.softcap).tanh() * options.softcap + mask
    exact = torch.promote_types(scores.dtype, torch.float32)
    return scores.softmax(-1, dtype=exact).to(value.dtype) @ value
