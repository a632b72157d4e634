"""Works out which keys each query sees, once for all the layers of a forward pass.

A token sees a run of keys that ends with itself, and that starts with its document or its sliding
window, whichever is later. The two attention kernels want that in different forms: FlashAttention
as a list of sequences, and the tiled kernel as a list of the tiles that are not wholly masked.

Both are made on the host from the documents' offsets, so nothing waits for the device. Whatever
changes from batch to batch is held in tensors, so a compiled block need not be compiled again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import devices
from ..devices.tiled_attention import Tile
from ..parallel.context import RowSplit
from ..torch_internals import mark_length_as_varying

Indices = NDArray[np.int64]

# The variable-length kernel puts documents on a grid axis, whose size CUDA limits to this.
DOCUMENTS_PER_LAUNCH = 65_535
# Small tiles waste fewer scores on the diagonal, and large ones take fewer calls.
FEWEST_TILE_QUERIES, MOST_TILE_QUERIES, MOST_TILE_KEYS = 128, 512, 2048


class Sequences(NamedTuple):
    """How the variable-length kernel is to divide its queries, or its keys."""

    offsets: Tensor  # [sequences + 1], from 0
    # Only this tensor's length matters: it is the longest sequence's. A compiled block would be
    # specialised on a plain int, but a tensor's size can vary without recompiling.
    longest: Tensor


class Launch(NamedTuple):
    """Consecutive queries of the flattened rows, for one call of the variable-length kernel."""

    tokens: int
    queries: Sequences
    keys: Sequences
    # Under CP, where the keys are in the flattened whole rows. Otherwise they match the queries.
    key_index: Tensor | None


class DocumentBounds(NamedTuple):
    visible: Tensor  # [rows, tokens, 2]: the columns of the first and last key that a query sees
    tiles: Tensor  # each `Tile` in turn, on the host
    launches: list[Launch]  # empty where FlashAttention cannot be used
    window: int | None  # None if it is no shorter than a row
    row_split: RowSplit | None


def document_bounds(
    positions: Tensor, host_offsets: Tensor, window: int | None, row_split: RowSplit | None
) -> DocumentBounds:
    """`positions` are of this rank's tokens, and `host_offsets` of the flattened whole rows."""
    device, rows = devices.of(positions.device), len(positions)
    width = positions.shape[1] * (row_split.size if row_split else 1)
    window = window if window and window < width else None
    spans = row_split.spans(width) if row_split else [(0, width)]
    offsets = host_offsets.numpy().astype(np.int64)
    row_starts = np.arange(rows)[:, None] * width
    # For each query, as indices into the flattened whole rows:
    own = row_starts + np.concatenate([np.arange(*span) for span in spans])
    document = np.repeat(offsets[:-1], np.diff(offsets))[own]
    first = np.maximum(document, own - window + 1) if window else document

    visible = np.stack([first - row_starts, own - row_starts], axis=-1)
    tiles, launches = _tile_list(visible, spans), []
    if device.has_flash_attention:
        launches = list(_launches(own, document, first, device, split=row_split is not None))
    on_device = device.upload(torch.from_numpy(visible).int())
    return DocumentBounds(on_device, tiles, launches, window, row_split)


def bounds_of_runs(visible: Tensor) -> DocumentBounds:
    """Takes any `[rows, tokens, 2]` of first and last keys, such as those of an image's tokens.

    Only the tiled kernel can let a token see later ones. This waits for the device.
    """
    tiles = _tile_list(visible.cpu().numpy(), [(0, visible.shape[1])])
    return DocumentBounds(visible.int(), tiles, [], None, None)


def _tile_list(visible: Indices, spans: list[tuple[int, int]]) -> Tensor:
    tiles = torch.from_numpy(np.array(list(_tiles(visible, spans))).ravel())
    mark_length_as_varying(tiles)
    return tiles


def tile_shape(queries: int, keys: int) -> tuple[int, int, int]:
    """Returns the most rows, queries and keys in a tile, given those of a row."""
    queries = min(max(FEWEST_TILE_QUERIES, -(-queries // 4)), MOST_TILE_QUERIES, queries)
    keys = min(keys, MOST_TILE_KEYS)
    return MOST_TILE_QUERIES * MOST_TILE_KEYS // (queries * keys), queries, keys


def _tiles(visible: Indices, spans: list[tuple[int, int]]) -> Iterator[Tile]:
    """Yields tiles that cover each pair of a query and a key that it sees."""
    rows, tokens, _ = visible.shape
    length, (together, size, most_keys) = tokens // len(spans), tile_shape(tokens, spans[-1][1])
    blocks = [
        (start, min(start + size, chunk + length))
        for chunk in range(0, tokens, length)
        for start in range(chunk, chunk + length, size)
    ]
    for row in range(0, rows, together):
        for start, end in blocks:
            first, last = visible[row : row + together, start:end].transpose(2, 0, 1)
            lowest, seen_by_all = int(first.min()), range(first.max(), last.min() + 1)
            for end_key in range(last.max() + 1, lowest, -most_keys):
                key = max(lowest, end_key - most_keys)
                masked = key not in seen_by_all or end_key - 1 not in seen_by_all
                yield Tile(row, row + together, start, end, key, end_key, masked)


def _launches(
    own: Indices, document: Indices, first: Indices, device: devices.Device, split: bool
) -> Iterator[Launch]:
    """Makes a sequence of each run of neighbouring queries in one document.

    Under CP such a run may start inside its document, and then has more keys than queries. The
    kernel lines up the last query with the last key, which is what causal attention needs.
    """
    own, document, first = own.ravel(), document.ravel(), first.ravel()
    breaks = np.flatnonzero((np.diff(own) != 1) | (np.diff(document) != 0)) + 1
    all_edges = np.concatenate([[0], breaks, [len(own)]])
    for at in range(0, len(all_edges) - 1, DOCUMENTS_PER_LAUNCH):
        edges = all_edges[at : at + DOCUMENTS_PER_LAUNCH + 1]
        queries = keys = _sequences(np.diff(edges), device)
        key_index = None
        if split:
            ends = own[edges[1:] - 1] + 1
            lengths = ends - first[edges[:-1]]
            index = np.repeat(ends - lengths.cumsum(), lengths) + np.arange(lengths.sum())
            keys, key_index = _sequences(lengths, device), device.upload(torch.from_numpy(index))
            mark_length_as_varying(key_index)
        yield Launch(int(edges[-1] - edges[0]), queries, keys, key_index)


def _sequences(lengths: Indices, device: devices.Device) -> Sequences:
    offsets = device.upload(torch.from_numpy(np.pad(lengths.cumsum(), (1, 0))).int())
    longest = offsets.new_empty(max(2, int(lengths.max())))  # compile specialises size 1
    for varying in (offsets, longest):  # they differ in every batch
        mark_length_as_varying(varying)
    return Sequences(offsets, longest)
