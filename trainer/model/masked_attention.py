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
    """The tensors are `[rows, heads, tokens, head_dim]`. `mask` must already hold the window.

    There is a sink for each head or, if a head's queries stand for several heads, for each query.
    """
    if not options.softcap and options.sinks is None:
        grouped = query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, scale=options.scale, enable_gqa=grouped
        )
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(group, dim=1) for x in (key, value))
    scores = query @ key.mT * (options.scale or query.shape[-1] ** -0.5)
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)) + mask
    if options.sinks is not None:
        sinks = options.sinks.to(scores.dtype).reshape(query.shape[1], -1, 1)
        scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value
