"""Lays sequences out as the rows of a forward pass.

A model that takes a `CachedAttention` gets one row, in which tokens that several sequences begin
with appear once. Any other model gets a row for each sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...data.rows.batch import Batch
from ...data.rows.row import NO_DOCUMENT, NO_TARGET
from ..devices import Device
from ..model.kv_cache import CachedAttention, CacheUse
from ..model.tree_attention import TreeAttention
from .requests import Tokens

Indices = NDArray[np.int64]

# Each pass computes a prefix that all sequences share anew, so it should hold several of them.
SEQUENCES_PER_PASS = 8


@dataclass(frozen=True)
class Packed:
    """The input of one forward pass."""

    batch: Batch
    places: list[Indices]  # for each sequence, where its tokens are in the flattened rows
    tree: TreeAttention | None = None
    use: CacheUse | None = None

    def attention(self, wanted: Tensor, device: Device) -> CachedAttention | None:
        if self.tree is None:
            return None
        return CachedAttention(device.upload(self.batch.positions), wanted, self.tree, self.use)


class Packer(Protocol):
    def sort_key(self, sequence: Tokens) -> bytes | int:
        """Sorting by this brings together the sequences that should share a pass."""

    def costs(self, sequences: Sequence[Tokens]) -> Indices:
        """Returns how many tokens each of the sorted sequences adds to those before it."""

    def fitting(self, lengths: Indices, costs: Indices, budget: int) -> int:
        """Returns how many sequences, from the first, make a pass of at most `budget` tokens."""

    def pack(self, sequences: Sequence[Tokens]) -> Packed: ...


@dataclass(frozen=True)
class TreePacker:
    """Packs sequences into one row as a prefix tree, so that shared beginnings appear once."""

    device: Device

    def sort_key(self, sequence: Tokens) -> bytes:
        return sequence.tobytes()

    def costs(self, sequences: Sequence[Tokens]) -> Indices:
        pairs = pairwise([np.empty(0, np.int32), *sequences])
        return np.array([len(b) - _shared_length(a, b) for a, b in pairs], np.int64)

    def fitting(self, lengths: Indices, costs: Indices, budget: int) -> int:
        limit = min(budget, max(self.device.tokens_per_pass, SEQUENCES_PER_PASS * int(lengths[0])))
        totals = lengths[0] - costs[0] + np.cumsum(costs)  # the first shares with no other
        most = max(1, int(np.searchsorted(totals, limit, side="right")))
        if most == len(lengths):
            return most
        # What is shared across the cut is computed twice, so cut between questions if possible.
        cuts = np.arange(most, most // 2, -1)
        return int(cuts[np.argmin((lengths[cuts] - costs[cuts]) / totals[cuts - 1])])

    def pack(self, sequences: Sequence[Tokens], singles: Sequence[tuple[int, int]] = ()) -> Packed:
        """`singles` are (token, position) pairs that go before the tree, and are not part of it."""
        costs = self.costs(sequences)
        size, first = int(costs.sum()), len(singles)
        inputs, positions = row = np.empty((2, first + size), np.int64)
        row[:, :first] = np.array(singles, np.int64).reshape(-1, 2).T
        ends, path, places, end = np.empty(size, np.int64), np.empty(0, np.int64), [], 0
        for sequence, cost in zip(sequences, costs.tolist(), strict=True):
            path = np.concatenate([path[: len(sequence) - cost], np.arange(end, end + cost)])
            end += cost
            ends[path] = end
            places.append(first + path)
            inputs[places[-1]], positions[places[-1]] = sequence, np.arange(len(sequence))
        tree = TreeAttention(
            torch.from_numpy(positions[first:]), torch.from_numpy(ends), self.device
        )
        return Packed(
            _batch(inputs[None], positions[None], np.zeros_like(inputs[None])), places, tree
        )


@dataclass(frozen=True)
class RowPacker:
    """Gives each sequence a padded row of its own."""

    device: Device

    def sort_key(self, sequence: Tokens) -> int:
        return -len(sequence)

    def costs(self, sequences: Sequence[Tokens]) -> Indices:
        return np.array([len(sequence) for sequence in sequences], np.int64)

    def fitting(self, lengths: Indices, costs: Indices, budget: int) -> int:
        rows = min(budget, self.device.tokens_per_pass) // int(lengths[0])
        return min(max(1, rows), len(lengths))

    def pack(self, sequences: Sequence[Tokens]) -> Packed:
        lengths = self.costs(sequences)[:, None]
        columns = np.arange(lengths.max())
        is_token = columns < lengths
        inputs = np.zeros(is_token.shape, np.int64)
        inputs[is_token] = np.concatenate(sequences)
        positions = np.where(is_token, columns, columns - lengths)  # padding is its own document
        documents = np.where(is_token, np.arange(len(sequences))[:, None], NO_DOCUMENT)
        places = [row * len(columns) + columns[: len(s)] for row, s in enumerate(sequences)]
        return Packed(_batch(inputs, positions, documents), places)


def _shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _batch(inputs: Indices, positions: Indices, documents: Indices) -> Batch:
    tokens, places, ids = map(torch.from_numpy, (inputs, positions, documents))
    return Batch(tokens, torch.full_like(tokens, NO_TARGET), places, ids)
