"""Causal attention that stays inside a document, for every model, and rotary positions.

A row may pack several documents, and a token must not attend to an earlier one.
`document_bounds.py` works out what each token sees, and `attend_in_documents` picks a kernel:
FlashAttention where that is exact, and otherwise one that computes the scores a tile at a time.
Neither stores anything for each pair of tokens, so memory is linear in `seq_len`. Inference brings
an attention of its own, from `kv_cache.py`.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import devices
from ..devices.tiled_attention import attend_in_tiles, dropout_noise
from ..parallel.context import RowSplit
from .architecture import Rope
from .document_bounds import DocumentBounds, document_bounds
from .kv_cache import CachedAttention
from .masked_attention import AttentionOptions
from .varlen_attention import attend_varlen

__all__ = [
    "AttentionMetadata",
    "DocumentBounds",
    "attend",
    "attend_in_documents",
    "attention_metadata",
    "document_bounds",
]


def attend_in_documents(
    query: Tensor, key: Tensor, value: Tensor, bounds: DocumentBounds, options: AttentionOptions
) -> Tensor:
    """Each token attends causally inside its document and the window of `bounds`.

    The tensors are `[rows, tokens, heads, dim]`, with rotary positions applied. `key` and `value`
    may have fewer heads, and `value` another dim. Under CP, each rank must call this.
    """
    # Under autocast, rotating may have left them in fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    dim, value_dim = query.shape[3], value.shape[3]
    scale = dim**-0.5 if options.scale is None else options.scale
    if bounds.row_split is not None:
        both = bounds.row_split.gather(torch.cat([key, value], dim=3))
        key, value = both.split([dim, value_dim], dim=3)

    widest = max(dim, value_dim)
    kernel = devices.of(query.device).attention_kernel(value.dtype, widest)
    if options.softcap or options.dropout or (kernel == "varlen" and not bounds.launches):
        kernel = "plain_tiles"
    if kernel != "plain_tiles" and dim != value_dim:  # fused kernels take one dim for all three
        query, key, value = (F.pad(x, (0, widest - x.shape[3])) for x in (query, key, value))
    if kernel == "varlen":
        output = attend_varlen(query, key, value, bounds, scale, options.sinks)
    else:
        noise = dropout_noise(query, key) if options.dropout else None
        tensors = query, key, value, options.sinks, bounds.visible, bounds.tiles, noise
        settings = scale, options.softcap, options.dropout, kernel == "fused_tiles"
        output, _ = attend_in_tiles(*tensors, *settings)
    return output if output.shape[3] == value_dim else output[..., :value_dim]


class AttentionMetadata(NamedTuple):
    """What all of the native decoder's layers need, built once per forward pass."""

    cos: Tensor  # [rows, tokens, 1, head_dim / 2]
    sin: Tensor
    bounds: DocumentBounds | None  # None if `cached` takes its place
    window: int | None
    cached: CachedAttention | None


def attention_metadata(
    positions: Tensor,
    host_offsets: Tensor,
    rope: Rope,
    head_dim: int,
    window: int | None,
    dtype: torch.dtype,
    cached: CachedAttention | None = None,
    row_split: RowSplit | None = None,
) -> AttentionMetadata:
    exact = torch.promote_types(dtype, torch.float32)
    angles = positions[..., None, None] * _frequencies(rope, head_dim, exact, positions.device)
    bounds = None if cached else document_bounds(positions, host_offsets, window, row_split)
    return AttentionMetadata(angles.cos(), angles.sin(), bounds, window, cached)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: AttentionMetadata,
    layer: nn.Module | None = None,
) -> Tensor:
    """Applies rotary positions, then causal attention within each document.

    The tensors are `[rows, tokens, heads, head_dim]`. `key` and `value` may have fewer heads.
    A KV cache keeps them under `layer`.
    """
    if metadata.cached is not None:
        # Rotated together, because with one token for each sequence it is the calls that take time.
        both = _rotate(torch.cat([query, key], dim=2), metadata)
        query, key = both.split([query.shape[2], key.shape[2]], dim=2)
        return metadata.cached.attend(layer, query, key, value, AttentionOptions(metadata.window))
    assert metadata.bounds is not None
    query, key = _rotate(query, metadata), _rotate(key, metadata)
    return attend_in_documents(query, key, value, metadata.bounds, AttentionOptions())


def _rotate(x: Tensor, metadata: AttentionMetadata) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    halves = (
        first * metadata.cos - second * metadata.sin,
        second * metadata.cos + first * metadata.sin,
    )
    return torch.cat([half.to(x.dtype) for half in halves], dim=-1)


def _frequencies(rope: Rope, head_dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    exponents = torch.arange(0, head_dim, 2, dtype=dtype, device=device) / head_dim
    frequencies: Tensor = 1 / rope.rope_theta**exponents
    if rope.rope_type != "llama3":
        return frequencies / rope.factor
    # Wavelengths that are short compared with the original context are kept, long ones are
    # stretched by `factor`, and those in between get a blend of the two.
    cycles = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
    band = rope.high_freq_factor - rope.low_freq_factor
    kept = ((cycles - rope.low_freq_factor) / band).clamp(0, 1)
    return frequencies * kept + frequencies / rope.factor * (1 - kept)
