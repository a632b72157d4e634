"""Causal attention over sequences that share their first tokens, which are then computed once.

The sequences form a prefix tree, whose tokens lie in one row in depth-first order. A token attends
to itself and its ancestors. The descendants of token j are the tokens up to `ends[j]`, so token i
sees token j if j <= i < ends[j].

Queries are taken a block at a time. Of the tokens before a block, only the ancestors of its first
token can be seen from it, so the cost grows with the length of a sequence and not of the row.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..devices import Device
from .masked_attention import AttentionOptions, additive_mask, attend_masked

# Masks grow with the square of a sequence's length. Past this size, each layer makes them anew.
_MOST_KEPT_MASK_VALUES = 2**27


class TreeAttention:
    def __init__(self, positions: Tensor, ends: Tensor, device: Device) -> None:
        """`positions` and `ends` are `[tokens]`, on the host."""
        self._device, self._size = device, device.queries_per_block
        self._positions, self._ends = device.upload(positions), device.upload(ends)
        self._keys = []  # for each block, the tokens that any of its queries may see
        for start in range(0, len(ends), self._size):
            ancestors = (ends[:start] > start).nonzero()[:, 0]
            own = torch.arange(start, min(start + self._size, len(ends)))
            self._keys.append(device.upload(torch.cat([ancestors, own])))
        self._masks: dict[int | None, list[Tensor]] = {}  # by window, as layers may differ in it
        self._keeps_masks = self._size * sum(map(len, self._keys)) <= _MOST_KEPT_MASK_VALUES

    def __len__(self) -> int:
        return len(self._ends)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """The tensors are `[tokens, heads, head_dim]`. `key` and `value` may have fewer heads."""
        window = options.window
        if self._keeps_masks and window not in self._masks:
            self._masks[window] = list(self._new_masks(window, query.dtype))
        if not self._device.groups_masked_queries:
            group = query.shape[1] // key.shape[1]
            key, value = (x.repeat_interleave(group, dim=1) for x in (key, value))
        blocks, masks = [], self._masks.get(window) or self._new_masks(window, query.dtype)
        for queries, seen, mask in zip(query.split(self._size), self._keys, masks, strict=True):
            inputs = queries, key.index_select(0, seen), value.index_select(0, seen)
            q, k, v = (x.transpose(0, 1)[None] for x in inputs)
            blocks.append(attend_masked(q, k, v, mask, options)[0].transpose(0, 1))
        return torch.cat(blocks)

    def _new_masks(self, window: int | None, dtype: torch.dtype) -> Iterator[Tensor]:
        tokens = torch.arange(len(self), device=self._ends.device)[:, None]
        for queries, seen in zip(tokens.split(self._size), self._keys, strict=True):
            visible = (seen <= queries) & (queries < self._ends[seen])
            if window:
                visible &= self._positions[queries] - window < self._positions[seen]
            yield additive_mask(visible, dtype)[None, None]
