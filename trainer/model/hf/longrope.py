"""Makes LongRoPE choose its factors for each window, as if that window were alone.

Such a model, Phi-3 for one, has short factors for a sequence within its original context and long
ones for any other. transformers chooses once for a whole batch, by the highest position in it, so
padding or a long neighbour would change a document's loss.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..pretrained import text_part


class LongRopePerWindow(nn.Module):
    """Takes the place of a rotary embedding, and asks it for both tables."""

    def __init__(self, rotary: nn.Module, original_context: int) -> None:
        super().__init__()
        self.rotary, self.original_context = rotary, original_context
        self.window_lengths: Tensor | None = None  # [rows, width], set before each forward pass

    def forward(self, x: Tensor, position_ids: Tensor, **options: Any) -> Any:
        if self.window_lengths is None:
            return self.rotary(x, position_ids, **options)
        edge = self.original_context
        short = self.rotary(x, position_ids.clamp(max=edge - 1), **options)
        long = self.rotary(x, F.pad(position_ids, (0, 1), value=edge), **options)
        is_long = (self.window_lengths > edge)[..., None]
        return tuple(torch.where(is_long, a[:, :-1], b) for a, b in zip(long, short, strict=True))


def original_context(config: Mapping[str, Any]) -> int | None:
    """Returns the longest sequence that takes the short factors, or None without LongRoPE."""
    rope = text_part(config).get("rope_parameters") or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def choose_per_window(model: nn.Module, context: int) -> list[LongRopePerWindow]:
    """Replaces the model's LongRoPE embeddings, and returns their replacements."""
    replacements = {
        name: LongRopePerWindow(module, context)
        for name, module in model.named_modules()
        if getattr(module, "rope_type", None) == "longrope"
    }
    for name, module in replacements.items():
        model.set_submodule(name, module)
    return list(replacements.values())
