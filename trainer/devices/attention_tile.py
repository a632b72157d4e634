"""The two kernels for one tile of `tiled_attention.py`. Tensors are `[rows, heads, tokens, dim]`.

`forward` returns the tile's own attention, and the log of each softmax's sum. `backward` is given
the output and the log-sums of the whole attention, and returns the tile's part of each gradient.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..torch_internals import cpu_attention, cpu_attention_backward

_GOLDEN_RATIO = 0x61C88647  # of 2**32. Multiplying by it mixes every bit into the highest ones.


class TileInputs(NamedTuple):
    query: Tensor
    key: Tensor  # may have fewer heads
    value: Tensor
    mask: Tensor | None  # [rows, 1, queries, keys], added to the scores
    bits: Tensor | None  # [rows, heads, queries, keys], random, for dropout


@dataclass(frozen=True)
class FusedTile:
    """The kernel behind SDPA on a CPU."""

    scale: float

    def forward(self, tile: TileInputs) -> tuple[Tensor, Tensor]:
        return cpu_attention(tile.query, tile.key, tile.value, tile.mask, self.scale)

    def backward(
        self, tile: TileInputs, gradient: Tensor, output: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, ...]:
        query, key, value, mask, _ = tile
        gradient, output = gradient.to(value.dtype), output.to(value.dtype)
        return cpu_attention_backward(
            gradient, query, key, value, output, log_sums, mask, self.scale
        )


@dataclass(frozen=True)
class PlainTile:
    """Matmuls in the inputs' dtype and a softmax in at least fp32, for any device and option."""

    scale: float
    softcap: float | None
    dropout: float

    def forward(self, tile: TileInputs) -> tuple[Tensor, Tensor]:
        scores = self._scores(tile)
        if tile.mask is not None:
            scores += tile.mask
        highest = scores.amax(-1, keepdim=True)
        weights = scores.sub_(highest).exp_()
        sums = weights.sum(-1, keepdim=True)
        if tile.bits is not None:
            weights *= self._kept(tile.bits, weights.dtype)
        return _product(weights, tile.value) / sums, (highest + sums.log())[..., 0]

    def backward(
        self, tile: TileInputs, gradient: Tensor, output: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, ...]:
        scores, exact = self._scores(tile), log_sums.dtype
        slope = 1 - (scores / self.softcap).square_() if self.softcap else None
        if tile.mask is not None:
            scores += tile.mask
        weights = used = scores.sub_(log_sums[..., None]).exp_()
        of_weights = _product(gradient, tile.value.mT).to(exact)
        if tile.bits is not None:
            kept = self._kept(tile.bits, exact)
            of_weights *= kept
            used = kept.mul_(weights)
        # A softmax's gradient is each weight's own, less their weighted mean over all tiles.
        mean = (gradient.to(exact) * output).sum(-1, keepdim=True)
        of_scores = of_weights.sub_(mean).mul_(weights)
        if slope is not None:
            of_scores *= slope
        of_scores, heads = of_scores.to(tile.key.dtype), tile.key.shape[1]
        return (
            _product(of_scores, tile.key).to(exact) * self.scale,
            (_grouped(of_scores, heads).mT @ _grouped(tile.query, heads)).to(exact) * self.scale,
            _grouped(used.to(gradient.dtype), heads).mT @ _grouped(gradient, heads),
        )

    def _scores(self, tile: TileInputs) -> Tensor:
        exact = torch.promote_types(tile.query.dtype, torch.float32)
        scores = _product(tile.query, tile.key.mT).to(exact)
        if self.softcap:
            return scores.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return scores.mul_(self.scale)

    def _kept(self, bits: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns 0 for each weight that is dropped, and for the rest what makes up for that."""
        lowest = min(round((self.dropout - 0.5) * 2**32), 2**31 - 1)
        gain = 1 / (1 - self.dropout) if self.dropout < 1 else 0
        return (bits * _GOLDEN_RATIO >= lowest).to(dtype).mul_(gain)


def _grouped(x: Tensor, heads: int) -> Tensor:
    """Joins the tokens of the query heads that share each key head."""
    return x.reshape(len(x), heads, -1, x.shape[3])


def _product(by_query_head: Tensor, by_key_head: Tensor) -> Tensor:
    left = _grouped(by_query_head.to(by_key_head.dtype), by_key_head.shape[1])
    return (left @ by_key_head).view(*by_query_head.shape[:3], -1)
