"""Runs a transformers model on a `CachedAttention`, through transformers' `AttentionInterface`."""

import math
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from .kv_cache import CachedAttention
from .masked_attention import AttentionOptions

# Families in which tokens meet only in the attention function, which is told all that shapes its
# scores. Any other may have sinks, biases or a recurrent state, and runs whole sequences instead.
CACHING = {
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral"),
    *("mixtral", "olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
}
_IMPLEMENTATION = "heldout_cached"
# The running pass's attention, and the implementation that it stands in for. They are not passed as
# keywords, because GPT-2 drops those in transformers 5.2.
_CURRENT: ContextVar[tuple[CachedAttention, str]] = ContextVar("cached_attention")


def longest_cached(config: Any) -> float:
    """Returns the length of the longest sequence that the model can run with a cache."""
    # A model with its own code (`auto_map`) may claim any family's name.
    if config.model_type not in CACHING or getattr(config, "auto_map", None):
        return 0
    # Past this length, a token's keys depend on how long its sequence gets.
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return math.inf


def cached_logits(lm: Any, inputs: Tensor, cached: CachedAttention) -> Tensor:
    """Returns the logits of the tokens `cached.wanted`, as `[1, wanted, vocabulary]`."""
    from transformers import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION, _attend)
    # The public `set_attn_implementation` walks the whole model, too slowly to do for each token.
    usual, lm.config._attn_implementation = lm.config._attn_implementation, _IMPLEMENTATION
    before = _CURRENT.set((cached, usual))
    try:
        logits: Tensor = lm(
            input_ids=inputs,
            position_ids=cached.positions,
            use_cache=False,
            logits_to_keep=cached.wanted,
        ).logits
    finally:
        _CURRENT.reset(before)
        lm.config._attn_implementation = usual
    return logits


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,  # transformers builds none for an implementation that it does not know
    *,
    sliding_window: int | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    cached, usual = _CURRENT.get()
    # In transformers 5.2, Gemma 2 runs on SDPA, which ignores the cap, and so trains without it.
    options = AttentionOptions(sliding_window, scaling, None if usual == "sdpa" else softcap)
    return cached.attend(layer, query, key, value, options), None
