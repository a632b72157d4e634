"""Translates a Hugging Face `config.json` into the native decoder's sizes and options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...data.schema import MAX_COUNT
from ..errors import RunError
from .limits import check_parameters

# model_type -> transformers' class
FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
REQUIRED = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")

# Options that change what a model computes, and the values that the native decoder supports.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "attention_dropout": (0,),
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "use_sliding_window": (False,),
}
OPTIONS = tuple(_IMPLEMENTED)
_ROPE_FACTORS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


@dataclass(frozen=True)
class Rope:
    rope_type: str = "default"
    rope_theta: float = 10_000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


@dataclass(frozen=True)
class Widths:
    """How wide any decoder's activations are, for an estimate of its memory."""

    vocabulary: int
    hidden: int
    queries: int  # the width of all query heads together
    keys: int
    head_dim: int
    mlp: int  # in a mixture of experts, the total width of the experts that one token uses
    head_norms: bool
    whole_scores: bool  # whether attention stores a score for every pair of tokens
    native: bool  # any other model's blocks are only roughly like the native decoder's
    own_attention: bool = False  # with a mask, in place of heldout's
    whole_logits: bool = False  # in place of the chunked loss


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    sliding_window: int | None
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    init_std: float

    def widths(self) -> Widths:
        return Widths(
            self.vocab_size,
            self.hidden_size,
            self.heads * self.head_dim,
            self.kv_heads * self.head_dim,
            self.head_dim,
            self.intermediate_size,
            self.qk_norm,
            whole_scores=False,
            native=True,
        )

    def flops_per_token(self, seq_len: int, frozen: float = 0) -> float:
        """Returns the matmul FLOPs per token of the forward and backward passes together.

        Causal attention counts as half of the full `seq_len` × `seq_len` score matrix. `frozen`
        is the share of the weights that take no gradient.
        """
        scores = self.heads * self.head_dim * min(seq_len, 2 * (self.sliding_window or seq_len))
        return (6 - 2 * frozen) * self.matmul_weights() + 6 * self.layers * scores

    def matmul_weights(self) -> int:
        attention = 2 * self.hidden_size * self.head_dim * (self.heads + self.kv_heads)
        mlp = 3 * self.hidden_size * self.intermediate_size
        return self.layers * (attention + mlp) + self.vocab_size * self.hidden_size


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    if missing := [key for key in (*REQUIRED, "vocab_size") if key not in config]:
        raise RunError(f"model: give from_pretrained, or the sizes {', '.join(missing)}")
    for key, values in _IMPLEMENTED.items():
        if config.get(key) is not None and config[key] not in values:
            raise _not_implemented(f"{key}: {config[key]}")
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        raise _not_implemented("layer_types other than full_attention")
    _check_numbers(config)

    family, heads = config["model_type"], config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_dim = config.get("head_dim") or (128 if family == "qwen3" else None)
    if heads % kv_heads:
        raise RunError(f"model: num_key_value_heads {kv_heads} must divide the {heads} heads")
    if head_dim is None and config["hidden_size"] % heads:
        raise RunError(f"model: num_attention_heads {heads} must divide hidden_size")
    head_dim = head_dim or config["hidden_size"] // heads
    if head_dim % 2:
        raise RunError(f"model: RoPE needs an even head_dim, not {head_dim}")
    attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
    arch = Architecture(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope=_rope_of(config),
        sliding_window=config.get("sliding_window", 4096) if family == "mistral" else None,
        tied=bool(config.get("tie_word_embeddings")),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        qk_norm=family == "qwen3",
        init_std=config.get("initializer_range", 0.02),
    )
    check_parameters(arch.matmul_weights())
    return arch


def _check_numbers(config: Mapping[str, Any]) -> None:
    """The recipe's own keys were checked, but not a config.json or the overrides of one."""
    optional = [key for key in ("num_key_value_heads", "head_dim") if config.get(key)]
    for key in (*REQUIRED, "vocab_size", *optional):
        if type(size := config[key]) is not int or size < 1:
            raise RunError(f"model: {key} must be a whole number above 0 (got {size!r:.60})")
    for key in ("rms_norm_eps", "initializer_range"):
        if config.get(key) is not None:
            _check_scalar(key, config[key])


def _check_scalar(key: str, value: object) -> None:
    if not (isinstance(value, int | float) and value >= 0):
        raise RunError(f"model: {key} must be a number from 0 (got {value!r:.60})")
    if isinstance(value, int) and value > MAX_COUNT:
        raise RunError(f"model: {key} is over the limit of {MAX_COUNT:,} for a whole number")


def with_classic_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of `config` with `rope_parameters` spelt as `rope_theta` and `rope_scaling`.

    Every version of transformers reads those two keys.
    """
    classic = dict(config)
    if parameters := dict(classic.pop("rope_parameters", None) or {}):
        classic["rope_theta"] = parameters.pop("rope_theta", None) or classic.get("rope_theta")
        if parameters not in ({}, {"rope_type": "default"}):
            classic["rope_scaling"] = classic.get("rope_scaling") or parameters
    classic["rope_theta"] = classic.get("rope_theta") or Rope.rope_theta
    return classic


def _rope_of(config: Mapping[str, Any]) -> Rope:
    classic = with_classic_rope(config)
    factors = dict(classic.get("rope_scaling") or {})
    kind = factors.pop("rope_type", factors.pop("type", "default"))
    theta = factors.pop("rope_theta", classic["rope_theta"])
    if kind not in _ROPE_FACTORS:
        raise _not_implemented(f"rope_type: {kind}")
    if factors.keys() != _ROPE_FACTORS[kind] or not all(
        isinstance(value, int | float) and value > 0 for value in factors.values()
    ):
        wanted = ", ".join(sorted(_ROPE_FACTORS[kind])) or "nothing"
        raise RunError(f"model.rope_scaling: rope_type {kind} takes {wanted}; got {factors}")
    for key, value in {"rope_theta": theta, **factors}.items():
        _check_scalar(key, value)
    return Rope(kind, theta, **factors)


def _not_implemented(option: str) -> RunError:
    return RunError(
        f"model: the native decoder does not implement {option}; "
        "a pretrained model can use model.implementation: transformers"
    )
