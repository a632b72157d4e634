"""Causal attention that stays inside a document, and rotary positions.

A row may pack several documents, and its positions restart at 0 with each one. A token must not
attend to an earlier document. FlashAttention's variable-length kernel ensures that from the
documents' offsets, with no mask. Where that kernel cannot run, SDPA gets a `seq_len` × `seq_len`
mask for each row, which is built from the positions. Inference brings an attention of its own,
from `kv_cache.py`.
"""

import inspect
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from .. import devices
from ..devices.base import AttentionKernel
from ..parallel.context import RowSplit
from ..torch_internals import mark_length_as_varying
from .architecture import Rope
from .kv_cache import CachedAttention
from .masked_attention import AttentionOptions, additive_mask

_VARLEN_GROUPS_QUERIES = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in 2.11


# The variable-length kernel puts documents on a grid axis, whose size CUDA limits to this.
DOCUMENTS_PER_LAUNCH = 65_535


class Launch(NamedTuple):
    """Consecutive documents of the flattened rows, for one call of the variable-length kernel."""

    tokens: int
    offsets: Tensor  # [documents + 1], from 0
    # Only this tensor's length matters: it is the longest document's. A compiled block would be
    # specialised on a plain int, but a tensor's size can vary without recompiling.
    longest: Tensor


class AttentionMetadata(NamedTuple):
    """The rotary tables and document bounds that all layers need, built once per forward pass."""

    cos: Tensor  # [rows, seq_len, 1, head_dim / 2]
    sin: Tensor
    kernel: AttentionKernel
    mask: Tensor | None  # [rows, 1, seq_len, seq_len] for SDPA
    launches: list[Launch]  # for the variable-length kernel
    window: int | None
    cached: CachedAttention | None = None  # if given, it takes the place of the kernel


def attention_metadata(
    positions: Tensor,
    host_offsets: Tensor,
    rope: Rope,
    head_dim: int,
    window: int | None,
    dtype: torch.dtype,
    cached: CachedAttention | None = None,
) -> AttentionMetadata:
    device, exact = devices.of(positions.device), torch.promote_types(dtype, torch.float32)
    angles = positions[..., None, None] * _frequencies(rope, head_dim, exact, positions.device)
    kernel = device.attention_kernel(dtype, head_dim)
    if cached is not None:
        return AttentionMetadata(angles.cos(), angles.sin(), kernel, None, [], window, cached)
    if kernel == "varlen":
        launches = _launches(host_offsets, device)
        return AttentionMetadata(angles.cos(), angles.sin(), kernel, None, launches, window)
    mask = _mask(positions, window, exact if kernel == "blocks" else dtype)
    return AttentionMetadata(angles.cos(), angles.sin(), kernel, mask, [], window)


def _launches(host_offsets: Tensor, device: devices.Device) -> list[Launch]:
    """Groups the documents into kernel launches, on the host so as not to wait for the device."""
    launches = []
    for first in range(0, len(host_offsets) - 1, DOCUMENTS_PER_LAUNCH):
        bounds = host_offsets[first : first + DOCUMENTS_PER_LAUNCH + 1]
        offsets = device.upload(bounds - bounds[0])
        longest = offsets.new_empty(max(2, int(bounds.diff().max())))  # compile specialises size 1
        for varying in (offsets, longest):  # they differ in every batch
            mark_length_as_varying(varying)
        launches.append(Launch(int(bounds[-1] - bounds[0]), offsets, longest))
    return launches


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: AttentionMetadata,
    layer: nn.Module | None = None,
) -> Tensor:
    """Applies rotary positions, then causal attention within each document.

    The tensors are `[rows, seq_len, heads, head_dim]`. `key` and `value` may have fewer heads.
    A KV cache keeps them under `layer`.
    """
    if metadata.cached is not None:
        # Rotated together, because with one token for each sequence it is the calls that take time.
        both = _rotate(torch.cat([query, key], dim=2), metadata)
        query, key = both.split([query.shape[2], key.shape[2]], dim=2)
        return metadata.cached.attend(layer, query, key, value, AttentionOptions(metadata.window))
    query, key = _rotate(query, metadata), _rotate(key, metadata)
    if metadata.kernel == "varlen":
        return _attend_varlen(query, key, value, metadata.launches, metadata.window)
    assert metadata.mask is not None
    if metadata.kernel == "blocks":
        return _attend_in_blocks(query, key, value, metadata.mask)
    # With a mask, the memory-efficient kernel cannot group queries.
    by_head = [x.transpose(1, 2) for x in (query, _ungroup(key, query), _ungroup(value, query))]
    return F.scaled_dot_product_attention(
        by_head[0], by_head[1], by_head[2], metadata.mask
    ).transpose(1, 2)


def _attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Runs SDPA on one block of queries at a time, with only the keys up to that block's end.

    The CPU's kernel computes even the scores that are masked, so leaving out later keys saves work.
    """
    length, dtype = query.shape[1], query.dtype
    size = max(128, -(-length // 4))
    # The mask is at least fp32, in which the CPU kernel's backward pass is faster than in bf16.
    query, key, value = (x.to(mask.dtype).transpose(1, 2) for x in (query, key, value))
    blocks = []
    with torch.autocast("cpu", enabled=False):
        for start in range(0, length, size):
            end = start + size
            block = F.scaled_dot_product_attention(
                query[:, :, start:end],
                key[:, :, :end],
                value[:, :, :end],
                mask[:, :, start:end, :end],
                enable_gqa=True,
            )
            blocks.append(block.transpose(1, 2).to(dtype))
    return torch.cat(blocks, dim=1)


def _attend_varlen(
    query: Tensor, key: Tensor, value: Tensor, launches: list[Launch], window: int | None
) -> Tensor:
    if not _VARLEN_GROUPS_QUERIES:
        key, value = _ungroup(key, query), _ungroup(value, query)
    options: dict[str, Any] = {"enable_gqa": True} if _VARLEN_GROUPS_QUERIES else {}
    options["window_size"] = (window - 1 if window and window < query.shape[1] else -1, 0)

    def run(launch: Launch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        offsets, longest = launch.offsets, launch.longest.shape[0]
        output = varlen_attn(q, k, v, offsets, offsets, longest, longest, **options)
        assert isinstance(output, Tensor)
        return output

    flat = [x.flatten(0, 1) for x in (query, key, value)]
    if len(launches) == 1:  # the usual case needs no copy
        return run(launches[0], *flat).view(query.shape)
    parts = [x.split([launch.tokens for launch in launches]) for x in flat]
    return torch.cat([run(*part) for part in zip(launches, *parts, strict=True)]).view(query.shape)


def _ungroup(shared: Tensor, query: Tensor) -> Tensor:
    group = query.shape[2] // shared.shape[2]
    return shared.unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3)


def _mask(positions: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    index = torch.arange(positions.shape[1], device=positions.device)
    distance = index[:, None] - index
    reach = positions.clamp(max=window - 1) if window else positions
    visible = (distance >= 0) & (distance <= reach[:, None, :, None])
    return additive_mask(visible, dtype)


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


class DocumentBounds(NamedTuple):
    positions: Tensor
    window: int | None


def document_bounds(
    positions: Tensor, host_offsets: Tensor, window: int | None, row_split: RowSplit | None
) -> DocumentBounds:
    return DocumentBounds(positions, window)


def attend_in_documents(
    query: Tensor, key: Tensor, value: Tensor, bounds: DocumentBounds, options: AttentionOptions
) -> Tensor:
    exact = torch.promote_types(value.dtype, torch.float32)
    q, k, v = (_ungroup(x, query).transpose(1, 2).to(exact) for x in (query, key, value))
    with torch.autocast(q.device.type, enabled=False):
        scores = q @ k.mT * (options.scale or q.shape[-1] ** -0.5)
        if options.softcap:
            scores = (scores / options.softcap).tanh() * options.softcap
        scores = scores + _mask(bounds.positions, bounds.window, exact)
        if options.sinks is not None:
            sinks = options.sinks[:, None, None].expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], -1)
        weights = F.dropout(scores.softmax(-1)[..., : k.shape[2]], options.dropout)
        return (weights @ v).transpose(1, 2).to(value.dtype)
