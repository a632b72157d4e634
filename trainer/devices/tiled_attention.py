"""Attention in memory that is linear in the row's length, wherever FlashAttention cannot run.

It uses FlashAttention's idea. The scores are computed one tile of queries and keys at a time, and
none are kept. A tile gives its own softmax and the log of that softmax's sum, which is enough to
merge it with the other tiles of its queries. The backward pass computes each tile's scores again,
and turns them into weights with the merged log-sums.

Which tiles there are depends on the documents. So the loops over them are inside an operator, which
`torch.compile` does not look into, and which reads its list of tiles from a tensor on the host.
"""

from collections.abc import Iterator
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attention_tile import FusedTile, PlainTile, TileInputs

# Finite, so that a query which sees nothing in one of its tiles gets a weight of 0 and not NaN.
_HIDDEN = -1e30


class Tile(NamedTuple):
    """Ranges of rows, of their queries and of their keys. Those of one query come together."""

    first_row: int
    end_row: int
    first_query: int
    end_query: int
    first_key: int
    end_key: int
    masked: int  # 0 if each of its queries sees all of its keys


@torch.library.custom_op("heldout::attend_in_tiles", mutates_args=())
def attend_in_tiles(
    query: Tensor,  # [rows, queries, heads, dim]
    key: Tensor,  # [rows, keys, fewer heads, dim]
    value: Tensor,
    sinks: Tensor | None,
    visible: Tensor,  # [rows, queries, 2]: the first and the last key that each query sees
    tiles: Tensor,  # each `Tile` in turn, on the host
    noise: Tensor | None,  # for dropout, from `dropout_noise`
    scale: float,
    softcap: float | None,
    dropout: float,
    fused: bool,  # whether to use the CPU's kernel, which has neither softcap nor dropout
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log of each softmax's sum as `[rows, queries, heads]`."""
    kernel = FusedTile(scale) if fused else PlainTile(scale, softcap, dropout)
    output, log_sums = _empty_results(query, key, value)
    output, previous = output.to(log_sums.dtype), None
    with torch.autocast(query.device.type, enabled=False):
        for queries, _keys, inputs in _each_tile(query, key, value, visible, tiles, noise, fused):
            part, part_sums = (x.transpose(1, 2) for x in kernel.forward(inputs))
            if queries == previous:
                earlier, _ = with_more_scores(output[queries], log_sums[queries], part_sums)
                part, part_sums = with_more_scores(part, part_sums, log_sums[queries])
                part += earlier
            output[queries], log_sums[queries], previous = part, part_sums, queries
    if sinks is not None:
        output, log_sums = with_more_scores(output, log_sums, sinks)
    return output.to(value.dtype), log_sums


@torch.library.custom_op("heldout::attend_in_tiles_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    tiles: Tensor,
    noise: Tensor | None,
    scale: float,
    softcap: float | None,
    dropout: float,
    fused: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    kernel = FusedTile(scale) if fused else PlainTile(scale, softcap, dropout)
    sums = [x.new_zeros(x.shape, dtype=log_sums.dtype) for x in (query, key, value)]
    results = gradient.contiguous(), output.contiguous(), log_sums.contiguous()
    with torch.autocast(query.device.type, enabled=False):
        for queries, keys, inputs in _each_tile(query, key, value, visible, tiles, noise, fused):
            parts = kernel.backward(inputs, *(x[queries].transpose(1, 2) for x in results))
            for total, where, part in zip(sums, (queries, keys, keys), parts, strict=True):
                total[where].add_(part.transpose(1, 2))
    return sums[0].to(query.dtype), sums[1].to(key.dtype), sums[2].to(value.dtype)


def with_more_scores(output: Tensor, log_sums: Tensor, more: Tensor) -> tuple[Tensor, Tensor]:
    """Rescales attention's results for one more score in each softmax, whose value is zero."""
    merged = torch.logaddexp(log_sums, more.to(log_sums.dtype))
    return output * (log_sums - merged).exp()[..., None], merged


def gradient_of_sinks(sinks: Tensor, gradient: Tensor, output: Tensor, log_sums: Tensor) -> Tensor:
    """A sink has no value, so all it does is to shrink the output by its own weight."""
    shrinking = (gradient.to(log_sums.dtype) * output).sum(-1) * (sinks - log_sums).exp()
    return -shrinking.flatten(0, -2).sum(0).to(sinks.dtype)


def dropout_noise(query: Tensor, key: Tensor) -> Tensor:
    """Draws 32 bits for each query and then each key, as `[rows, heads, queries + keys]`.

    Whether a weight is dropped is a hash of its query's and its key's bits. So the backward pass
    finds the same mask without anyone storing it.
    """
    shape = query.shape[0], query.shape[2], query.shape[1] + key.shape[1]
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=query.device)


def _each_tile(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    tiles: Tensor,
    noise: Tensor | None,
    fused: bool,
) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice], TileInputs]]:
    """Yields each tile's index into the queries, its index into the keys, and its inputs."""
    exact = torch.promote_types(value.dtype, torch.float32)
    # The CPU kernel's backward pass is faster in fp32 than in bf16.
    dtype = exact if fused else value.dtype
    query, key, value = (x.to(dtype).contiguous().transpose(1, 2) for x in (query, key, value))
    # In floats, exact for rows of 2**22 tokens: on a CPU, arithmetic is faster than comparisons.
    columns = torch.arange(key.shape[2], dtype=exact, device=key.device)
    first, last = visible[:, None].to(exact).split(1, dim=-1)
    middle, reach = (first + last) / 2, (last - first) / 2
    for tile in starmap(Tile, tiles.view(-1, len(Tile.__annotations__)).tolist()):
        rows = slice(tile.first_row, tile.end_row)
        queries, keys = slice(tile.first_query, tile.end_query), slice(tile.first_key, tile.end_key)
        mask = bits = None
        if tile.masked:
            distance = (columns[keys] - middle[rows, :, queries]).abs_()
            mask = distance.sub_(reach[rows, :, queries]).clamp_(0, 1).mul_(_HIDDEN)
        if noise is not None:
            bits = noise[rows, :, queries, None] ^ noise[rows, :, None, query.shape[2] :][..., keys]
        tensors = query[rows, :, queries], key[rows, :, keys], value[rows, :, keys]
        yield (rows, queries), (rows, keys), TileInputs(*tensors, mask, bits)


@attend_in_tiles.register_fake
def _empty_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    exact = torch.promote_types(value.dtype, torch.float32)
    shape = query.shape[:3]
    return value.new_empty(*shape, value.shape[3]), value.new_empty(shape, dtype=exact)


@_gradients.register_fake
def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[3:6])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.settings = inputs[7:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    output, log_sums, query, key, value, sinks, *rest = ctx.saved_tensors
    results = gradient, output, log_sums
    of_inputs = _gradients(*results, query, key, value, *rest, *ctx.settings)
    of_sinks = None if sinks is None else gradient_of_sinks(sinks, *results)
    return *of_inputs, of_sinks, *[None] * (len(rest) + len(ctx.settings))


attend_in_tiles.register_autograd(_backward, setup_context=_save)

# For a selective checkpointing policy, which names the operators whose results it keeps.
TILED_ATTENTION = torch.ops.heldout.attend_in_tiles.default
