"""Puts heldout's attention in a transformers model, through its two registries.

A model asks one registry for its masks, and hands each layer's mask to a function from the other.
Our mask is no tensor but a `Visibility`, which says where the documents are. It reaches each layer
as an ordinary argument, so a recomputed or compiled layer finds it too. A model that does anything
else with its mask fails at once, which the probe takes as a no.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import LoneRankError
from ...parallel.context import RowSplit
from ..attention import DocumentBounds, attend_in_documents, document_bounds
from ..document_bounds import bounds_of_runs
from ..kv_cache import CachedAttention
from ..masked_attention import AttentionOptions

IMPLEMENTATION = "heldout"
# Tensors that models pass to an attention function, and that do not change its result.
_IGNORED = {"position_ids", "cache_position", "position_embeddings"}
_QUERIES_AT_ONCE = 512


class Visibility(NamedTuple):
    """Which keys each query sees. One of the first two fields is set."""

    bounds: DocumentBounds | None
    cached: CachedAttention | None
    window: int | None
    caps_scores: bool

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 slices its masks, in a way that keeps all of them when all logits are wanted."""
        parts = index if isinstance(index, tuple) else ()
        if parts and all(part in (slice(None), slice(0, None)) for part in parts):
            return self
        return tuple.__getitem__(self, index)


@dataclass(frozen=True)
class Rows:
    """The rows of the running forward pass, from which its masks are made."""

    positions: Tensor
    host_offsets: Tensor
    row_split: RowSplit | None
    cached: CachedAttention | None
    has_images: bool
    caps_scores: bool  # False if the model's own attention ignores its soft cap
    window: int | None = None  # for the probe: takes the place of each layer's own


_ROWS: ContextVar[Rows] = ContextVar("rows")


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, _visibility)


@contextmanager
def attending_to(rows: Rows) -> Iterator[None]:
    before = _ROWS.set(rows)
    try:
        yield
    finally:
        _ROWS.reset(before)


def _visibility(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any
) -> Visibility:
    rows = _ROWS.get()
    window, positions = rows.window or local_size, rows.positions
    if rows.cached is not None:
        return Visibility(None, rows.cached, window, rows.caps_scores)
    if rows.has_images and (options.get("use_vmap") or _looks_ahead(mask_function, positions)):
        bounds = bounds_of_runs(_runs_of_keys(mask_function, positions, options))
    else:
        bounds = document_bounds(positions, rows.host_offsets, window, rows.row_split)
    return Visibility(bounds, None, window, rows.caps_scores)


def _runs_of_keys(
    mask_function: Callable[..., Tensor], positions: Tensor, options: dict[str, Any]
) -> Tensor:
    """Returns the first and last key that each query sees, from the model's own mask.

    The mask is made for a few queries at a time, so that memory stays linear.
    """
    from transformers.masking_utils import sdpa_mask

    documents, runs = (positions == 0).cumsum(1), []
    keys = torch.arange(positions.shape[1], device=positions.device)
    for start in range(0, len(keys), _QUERIES_AT_ONCE):
        queries = keys[start : start + _QUERIES_AT_ONCE]
        part = {"q_length": len(queries), "q_offset": start}
        given: Any = options | part | {"allow_is_causal_skip": False}
        mask: Any = sdpa_mask(mask_function=mask_function, **given)
        seen = mask[:, 0] & (documents[:, queries, None] == documents[:, None])
        first, last = seen.int().argmax(2), (seen * keys).amax(2)
        if not (seen.sum(2) == last - first + 1).all():
            raise LoneRankError(
                "with images, this model's attention skips tokens; heldout's cannot"
            )
        runs.append(torch.stack([first, last], dim=2))
    return torch.cat(runs, dim=1)


def _looks_ahead(mask_function: Callable[..., Tensor], positions: Tensor) -> bool:
    """Whether any token sees the next, as those of one image do in Gemma 3."""
    rows, tokens = (torch.arange(size, device=positions.device) for size in positions.shape)
    return bool(mask_function(rows[:, None], rows[:1], tokens[:-1], tokens[1:]).any())


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[rows, heads, width, head_dim]`, and returns `[rows, width, heads, head_dim]`."""
    for name, other in others.items():
        # Such as the keys that a sparse attention chose, which a short probe would not miss.
        if isinstance(other, Tensor) and name not in _IGNORED:
            raise NotImplementedError(f"its attention also takes {name}")
    bounds, cached, window, caps_scores = attention_mask
    options = AttentionOptions(window, scaling, softcap if caps_scores else None, s_aux, dropout)
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if cached is not None:
        return cached.attend(layer, query, key, value, options).contiguous(), None
    assert bounds is not None
    return attend_in_documents(query, key, value, bounds, options).contiguous(), None
