"""Writes a tiny random model of any causal family that transformers has.

A family's default config is shrunk by the names of its keys, which most families share. What makes
a family itself is kept: one layer of each kind that it has, grouped heads, experts, soft caps and
multipliers, and windows that are shorter than a short document. Dropout is off, and every tensor is
random, so that no norm, bias or sink can be left out without changing the loss.
"""

import copy
import inspect
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from tiny_sizes import HIDDEN, OVERRIDES, PERTURBATION, SIZES, WHERE_UNSET
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from heldout.data.tokens.tokenizer import load_tokenizer

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
BOS, EOS = 256, 257  # of the `bytes` tokenizer
LAYER_COUNTS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"
NOISE = re.compile(r"dropout|pdrop|layerdrop|jitter|drop_path")
ROUTER_LOSS = re.compile("aux_loss_coef|moe_loss_weight")


def tiny_config(family: str) -> Any:
    return AutoConfig.for_model(family, **_shrunk(AutoConfig.for_model(family)))


def _shrunk(default: Any) -> dict[str, Any]:
    """Returns the arguments that make a tiny config of the same class as `default`."""
    declared = inspect.signature(type(default).__init__).parameters
    stored = default.to_dict()
    names = {key: default.attribute_map.get(key, key) for key in declared}
    values = {key: stored[name] for key, name in names.items() if name in stored}
    tiny: dict[str, Any] = {}
    for key, value in values.items():
        if key in default.sub_configs and value is not None:
            part = getattr(default, key)
            tiny[key] = _shrunk(part) | ({"model_type": part.model_type} if part.model_type else {})
        elif key in SIZES and (value or key in WHERE_UNSET):
            tiny[key] = SIZES[key]
        elif isinstance(value, float) and (NOISE.search(key) or ROUTER_LOSS.search(key)):
            tiny[key] = 0.0
        elif key.endswith("_token_id") and isinstance(value, int) and value > EOS:
            tiny[key] = 1 if key == "pad_token_id" else EOS + 1  # some count positions from PAD
    if "vocab_size" in values:
        tiny |= {"bos_token_id": BOS, "eos_token_id": EOS}
    if "kv_lora_rank" in values:  # latent attention has a key for each head, and rotates a part
        tiny |= {"num_key_value_heads": SIZES["num_attention_heads"]}
        tiny |= {"head_dim": SIZES["qk_rope_head_dim"]} if "head_dim" in values else {}
    overrides = OVERRIDES.get(default.model_type, {})
    return tiny | _one_layer_of_each_kind(values) | copy.deepcopy(overrides)


def _one_layer_of_each_kind(values: dict[str, Any]) -> dict[str, Any]:
    """Cuts the count of layers, and each list that has an entry for every layer."""
    counts = [key for key in LAYER_COUNTS if values.get(key)]
    layers = values[counts[0]] if counts else None
    lists = {
        key: value
        for key, value in values.items()
        if isinstance(value, list) and len(value) == layers and re.search("types?$|rope", key)
    }
    kinds = list(dict.fromkeys(zip(*lists.values(), strict=True))) or [()]
    kinds *= 2 if len(kinds) == 1 else 1
    cut = {key: [kind[index] for kind in kinds] for index, key in enumerate(lists)}
    return cut | dict.fromkeys(counts, len(kinds))


def auto_class(config: Any) -> Any:
    """A vision-language family is built whole, as its published models are."""
    has_parts = config.get_text_config() is not config and not config.is_encoder_decoder
    sees = has_parts and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if sees else AutoModelForCausalLM


def write_tiny_model(family: str, folder: Path) -> None:
    """Saves the model, with the `bytes` tokenizer. The same family always gets the same weights."""
    config = tiny_config(family)
    with torch.device("meta"):
        size = auto_class(config).from_config(tiny_config(family)).num_parameters()
    if size > 5_000_000:
        raise ValueError(f"its config does not shrink below {size:,} parameters")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class(config).from_config(config, dtype=torch.float32)
        stored = model.state_dict().keys()
        biases = [b for name, b in model.named_buffers() if name in stored and "bias" in name]
        for tensor in (*model.parameters(), *biases):
            if tensor.is_floating_point():
                # A wide matrix gets less, so that it keeps the size of what passes through it.
                width = max(HIDDEN, tensor.shape[-1]) if tensor.ndim > 1 else HIDDEN
                tensor += PERTURBATION.get(family, 0.6) * width**-0.5 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    load_tokenizer("bytes").save(folder)


def with_router_loss(folder: Path, copy_to: Path) -> Path | None:
    """Copies a tiny model with its router's balancing loss turned on, if it has one."""
    config = (folder / "config.json").read_text()
    changed = re.sub(rf'({ROUTER_LOSS.pattern})": 0\.0\b', r'\1": 0.1', config)
    if changed == config:
        return None
    shutil.copytree(folder, copy_to)
    (copy_to / "config.json").write_text(changed)
    return copy_to
