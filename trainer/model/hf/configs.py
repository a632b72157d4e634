"""Reads a model's config through the optional `transformers` package, and stores it again."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....data.errors import how_to_install
from ....data.reading.hub import split_revision
from ...errors import RunError
from ..architecture import Widths
from ..overrides import overridden, with_rope_parameters
from .anatomy import setting
from .building import sees_images

# This key in a checkpoint's config.json marks a transformers model, even one of a native family.
USES_TRANSFORMERS = "heldout_uses_transformers"
# And this one a whole vision-language model. Earlier checkpoints hold only its causal model.
_KEEPS_VISION = "heldout_keeps_vision"


def load_transformers_config(
    model: str, overrides: Mapping[str, Any], trust_remote_code: bool
) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise RunError(
            f'model.from_pretrained: "{model}" needs the transformers extra; '
            + how_to_install("transformers")
        ) from error
    name, revision = _name_and_revision(model)
    try:
        config = transformers.AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # a config's validators have no common class
        reason = str(error).replace(":\n", ":", 1).partition("\n")[0]
        if "trust_remote_code" in str(error):
            reason = "it needs code of its own; read that, then set model.trust_remote_code: true"
        raise RunError(f'model.from_pretrained: cannot build "{model}": {reason}') from error
    config = _with_overrides(config, overrides)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or sees_images(config)
    if not is_causal and not trust_remote_code:
        raise RunError(f'model.from_pretrained: "{model}" is not a causal language model')
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if masked and not getattr(config, "is_decoder", False):
        raise RunError(f'model.from_pretrained: "{model}" is an encoder, which sees its targets')
    marks = {key: vars(config).pop(key, None) for key in (USES_TRANSFORMERS, _KEEPS_VISION)}
    return causal_part(config) if left_out_vision(marks) else config


def left_out_vision(stored: Mapping[str, Any]) -> bool:
    """Given a checkpoint's config.json, whether its model is only the `causal_part`."""
    return bool(stored.get(USES_TRANSFORMERS)) and not stored.get(_KEEPS_VISION)


def causal_part(config: Any) -> Any:
    """Returns the config of what `AutoModelForCausalLM` builds, which may be the text model."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if not sees_images(config) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return config
    text = config.get_text_config()
    built: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return text if built.config_class is type(text) else config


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


def widths_of(model: Any) -> Widths | None:
    """Reads the model's widths from its config, under the names that most families use.

    Returns None if the config does not have those names.
    """
    text_config = model.lm.config.get_text_config()

    def first(*names: str) -> int:
        sizes = (setting(text_config, name) for name in names)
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
        whole_scores=model.attention_implementation == "eager",
        native=False,
        own_attention=not model.shortcuts.attention,
        whole_logits=not model.shortcuts.logits,
    )


def describe(config: Any, model: str) -> dict[str, Any]:
    """Returns the config.json to store in a checkpoint.

    A checkpoint holds no code, so `auto_map` is rewritten to say where the model's own code is.
    """
    values: dict[str, Any] = json.loads(config.to_json_string())
    name, _ = _name_and_revision(model)
    home = Path(name).resolve() if Path(name).is_dir() else name
    for role, reference in values.get("auto_map", {}).items():
        if isinstance(reference, str) and "--" not in reference:
            values["auto_map"][role] = f"{home}--{reference}"
    return (
        values | {USES_TRANSFORMERS: True} | ({_KEEPS_VISION: True} if sees_images(config) else {})
    )
