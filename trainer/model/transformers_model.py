"""Runs a causal language model through the optional `transformers` package.

This is the path for families that the native decoder does not implement, and for recipes that ask
for transformers. Such a model runs under data parallelism only.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ...data.reading.hub import split_revision
from ..errors import RunError
from .architecture import Widths
from .interface import CachingModel
from .kv_cache import CachedAttention
from .longrope import LongRopePerWindow
from .overrides import overridden, with_rope_parameters
from .transformers_cache import cached_logits, longest_cached

# This key in a checkpoint's config.json marks a transformers model, even one of a native family.
USES_TRANSFORMERS = "heldout_uses_transformers"

# Families that transformers keeps from attending across documents, given their positions.
ISOLATING = {"gemma", "gemma2", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3"}


class TransformersModel(CachingModel):
    def __init__(self, lm: nn.Module) -> None:
        super().__init__()
        self.lm = lm
        self.long_ropes: list[LongRopePerWindow] = []

    def can_cache(self, length: int) -> bool:
        return length <= longest_cached(self.lm.config)

    def forward(
        self,
        inputs: Tensor,
        window_lengths: Tensor | None = None,
        cached: CachedAttention | None = None,
        **options: Tensor,
    ) -> Tensor:
        for rope in self.long_ropes:
            rope.window_lengths = window_lengths if cached is None else None
        if cached is not None:
            return cached_logits(self.lm, inputs, cached)
        logits: Tensor = self.lm(input_ids=inputs, use_cache=False, **options).logits
        return logits


class IsolatingTransformersModel(TransformersModel):
    """A transformers model that uses `positions` to keep packed documents apart."""

    def forward(  # type: ignore[override]
        self,
        inputs: Tensor,
        positions: Tensor,
        window_lengths: Tensor | None = None,
        cached: CachedAttention | None = None,
    ) -> Tensor:
        return super().forward(inputs, window_lengths, cached, position_ids=positions)


def load_transformers_config(
    model: str, overrides: Mapping[str, Any], trust_remote_code: bool
) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise RunError(
            f'model.from_pretrained: "{model}" needs the transformers extra: '
            "pip install transformers"
        ) from error
    name, revision = _name_and_revision(model)
    try:
        config = transformers.AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        if "trust_remote_code" in str(error):
            reason = "it needs code of its own; read that, then set model.trust_remote_code: true"
        raise RunError(f'model.from_pretrained: cannot build "{model}": {reason}') from error
    config = _with_overrides(config, overrides)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not trust_remote_code:
        raise RunError(f'model.from_pretrained: "{model}" is not a causal language model')
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if masked and not getattr(config, "is_decoder", False):
        raise RunError(f'model.from_pretrained: "{model}" is an encoder, which sees its targets')
    vars(config).pop(USES_TRANSFORMERS, None)
    return config


def _name_and_revision(model: str) -> tuple[str, str]:
    name, revision = split_revision(model)
    return str(Path(name).expanduser()), revision or "main"


def _with_overrides(config: Any, overrides: Mapping[str, Any]) -> Any:
    ids = {key: overrides[key] for key in ("bos_token_id", "eos_token_id") if key in overrides}
    if others := {config.attribute_map.get(k, k): v for k, v in overrides.items() if k not in ids}:
        if hasattr(config, "rope_parameters"):
            others = with_rope_parameters(others)
        values = overridden(config.to_dict(), others)
        try:  # built anew, because a config checks its values and derives others from them
            config = type(config).from_dict(values)
        except Exception as error:  # its validators have no common class
            raise RunError(f"model.config: transformers refuses it: {error}") from error
    config.update(ids)
    return config


def isolates_documents(config: Any) -> bool:
    # A model with its own code (`auto_map`) may claim any family's name, so it is not relied on.
    return config.model_type in ISOLATING and not getattr(config, "auto_map", None)


def widths_of(model: Any) -> Widths | None:
    """Reads the model's widths from its config, under the names that most families use.

    Returns None if the config does not have those names.
    """
    text_config = model.lm.config.get_text_config()

    def first(*names: str) -> int:
        sizes = (getattr(text_config, name, None) for name in names)
        return next((size for size in sizes if isinstance(size, int) and size), 0)

    hidden, heads = first("hidden_size"), first("num_attention_heads")
    if not (hidden and heads):
        return None
    head_dim = first("head_dim") or hidden // heads
    mlp = first("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden
    return Widths(
        text_config.vocab_size,
        hidden,
        heads * head_dim,
        (first("num_key_value_heads") or heads) * head_dim,
        head_dim,
        mlp * (first("num_experts_per_tok") or 1),
        head_norms=False,
        whole_scores=text_config._attn_implementation == "eager",
        native=False,
    )


def describe(config: Any, model: str) -> dict[str, Any]:
    """Returns the config.json to store in a checkpoint.

    A checkpoint holds no code, so `auto_map` is rewritten to say where the model's own code is.
    """
    values = json.loads(config.to_json_string())
    name, _ = _name_and_revision(model)
    home = Path(name).resolve() if Path(name).is_dir() else name
    for role, reference in values.get("auto_map", {}).items():
        if isinstance(reference, str) and "--" not in reference:
            values["auto_map"][role] = f"{home}--{reference}"
    return {**values, USES_TRANSFORMERS: True}


def build_transformers_model(
    config: Any, weights: str | None, trust_remote_code: bool
) -> TransformersModel:
    """Builds the model and loads `weights`, which is a hub id or a folder.

    If `weights` is None, the parameters are random, for a checkpoint to overwrite.
    """
    from transformers import AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
    if weights is None:
        lm = AutoModelForCausalLM.from_config(config, **options)
    else:
        name, revision = _name_and_revision(weights)
        try:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                name,
                revision=revision,
                config=config,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are in the report
                **options,
            )
        except OSError as error:
            raise RunError(f"model.from_pretrained: {error}") from error
        except SafetensorError as error:
            raise RunError(f'"{weights}" has a damaged safetensors file: {error}') from error
        lm, report = loaded
        # Old files store this constant of the attention mask beside the weights.
        extra = report["unexpected_keys"]
        report["unexpected_keys"] = [key for key in extra if not key.endswith(".masked_bias")]
        # transformers would fill a missing tensor at random.
        for problem in ("missing", "unexpected", "mismatched"):
            if names := sorted(report[f"{problem}_keys"]):
                raise RunError(
                    f'model.from_pretrained: "{weights}" has {problem} tensors: {names[:5]}'
                )
    return (IsolatingTransformersModel if isolates_documents(config) else TransformersModel)(lm)
