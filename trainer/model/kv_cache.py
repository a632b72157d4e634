"""The attention of inference, in which no token's keys and values are computed twice.

A forward pass is one row. It starts with the newest token of each sequence that is being generated,
which attends to that sequence's slot in the `KVCache`. Then come whole sequences, as a prefix tree:
those whose likelihood is wanted, or prompts, whose keys and values go into free slots.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from .masked_attention import AttentionOptions, additive_mask, attend_masked
from .tree_attention import TreeAttention


class KVCache:
    """The keys and values of `slots` sequences of up to `length` tokens, for this rank's layers.

    A layer's tensors are made at its first use, so they have whichever heads TP left on this rank.
    """

    def __init__(self, slots: int, length: int) -> None:
        self.slots, self.length = slots, length
        self._layers: dict[Hashable, list[Tensor]] = {}

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for layer in self._layers.values() for stored in layer)

    def of(self, layer: Hashable, key: Tensor, value: Tensor) -> list[Tensor]:
        """Returns the room for such keys and such values, each as `[slots, heads, length, dim]`."""
        if layer not in self._layers:
            # Zeros, because a NaN in unused memory would get through the mask.
            self._layers[layer] = [
                x.new_zeros(self.slots, x.shape[-2], self.length, x.shape[-1]) for x in (key, value)
            ]
        return self._layers[layer]

    def move(self, source: int, target: int, length: int) -> None:
        for layer in self._layers.values():
            for stored in layer:
                stored[target, :, :length] = stored[source, :, :length]


@dataclass
class CacheUse:
    """What one forward pass reads from a `KVCache`, and writes to it."""

    cache: KVCache
    continued: int  # token i of the row continues slot i, for the first so many
    longest: int  # of those sequences, with its new token
    writes: tuple[Tensor, ...]  # tokens of the row, and the slot and position that each goes to


@dataclass
class CachedAttention:
    """The attention of one forward pass, for all of its layers."""

    positions: Tensor  # [1, tokens]
    wanted: Tensor  # the tokens whose logits will be read
    tree: TreeAttention
    use: CacheUse | None = None
    _masks: dict[int | None, Tensor] = field(default_factory=dict)  # by window

    def attend(
        self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """The tensors are `[1, tokens, heads, head_dim]`, with rotary positions applied."""
        query, key, value = query[0], key[0], value[0]
        if query.dtype != value.dtype:  # under autocast, rotating may have left them in fp32
            query, key = query.to(value.dtype), key.to(value.dtype)
        parts, first = [], self.use.continued if self.use else 0
        if self.use:
            both, (tokens, slots, positions) = self.use.cache.of(layer, key, value), self.use.writes
            for stored, new in zip(both, (key, value), strict=True):
                stored[slots, :, positions] = new.index_select(0, tokens)
            if first:
                keys, values = (stored[:first, :, : self.use.longest] for stored in both)
                parts.append(self._attend_to_slots(query[:first], keys, values, options))
        if len(self.tree):
            rest = slice(first, first + len(self.tree))
            parts.append(self.tree.attend(query[rest], key[rest], value[rest], options))
        output = parts[0] if len(parts) == 1 else torch.cat(parts)
        if padding := len(query) - len(output):  # which TP needs to divide the row
            output = F.pad(output, (0, 0, 0, 0, 0, padding))
        return output[None]

    def _attend_to_slots(
        self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        slots, heads, length, _ = keys.shape
        if (window := options.window) not in self._masks:
            distance = self.positions[0, :slots, None] - torch.arange(length, device=keys.device)
            visible = (distance >= 0) & (distance < (window or length))
            self._masks[window] = additive_mask(visible, query.dtype)[:, None, None]
        # The heads that share a key head are its queries, so the cache is read once for them all.
        grouped = query.unflatten(1, (heads, -1))
        return attend_masked(grouped, keys, values, self._masks[window], options).flatten(1, 2)
