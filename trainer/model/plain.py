"""Makes the `ModelSpec` of a recipe's model as its config has it, before any transform.

`NativeKind` and `TransformersKind` answer the same questions, so their caller need not know which
it has.
"""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import torch
from torch import nn

from ...data.tokens.tokenizer import Tokenizer
from ..parallel.layout import Divisibility
from ..parallel.plan import ParallelPlan
from .architecture import FAMILIES, OPTIONS, architecture_of, with_classic_rope
from .config import ModelConfig
from .decoder import Decoder
from .decoder_plan import decoder_plan
from .longrope import choose_per_window, original_context
from .overrides import overridden, with_classic_keys
from .pretrained import read_config
from .saved import WeightSource
from .spec import ModelSpec
from .transformers_model import (
    USES_TRANSFORMERS,
    TransformersModel,
    build_transformers_model,
    describe,
    isolates_documents,
    load_transformers_config,
    widths_of,
)
from .weights import Weights

_IDS = ("bos_token_id", "eos_token_id")
_SIZES = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class NativeKind:
    config: dict[str, Any]

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config

    def with_defaults_from(self, tokenizer: Tokenizer) -> "NativeKind":
        ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
        return NativeKind({"vocab_size": tokenizer.vocab_size} | ids | self.config)

    def spec(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        weights: Weights,
        source: Callable[[], WeightSource],
    ) -> ModelSpec:
        config = self.config | {"vocab_size": vocab_size}
        arch = architecture_of(config)
        reader = cache(lambda: weights.of_decoder(source(), arch))

        def build() -> Decoder:
            with torch.device("meta"):
                return Decoder(arch)

        identity = asdict(arch)
        del identity["init_std"]
        # Spelt out, because each family has defaults of its own.
        explicit = {"num_key_value_heads": arch.kv_heads, "head_dim": arch.head_dim}
        return ModelSpec(
            build,
            build,
            decoder_plan(arch.hidden_size, lambda name, like: reader()(name)),
            Divisibility(arch.kv_heads, arch.layers),
            identity,
            True,
            tokenizer,
            with_classic_rope(config) | explicit | {"tie_word_embeddings": arch.tied},
            vocab_size,
            lambda model: arch.widths(),
            arch,
            reader,
        )


@dataclass(frozen=True)
class TransformersKind:
    config: Any
    origin: str
    overrides: dict[str, Any]
    rope_per_window: bool

    @property
    def text_config(self) -> dict[str, Any]:
        text = self.config.get_text_config()
        return {key: getattr(text, key, None) for key in (*_SIZES, *_IDS, "pad_token_id")}

    def spec(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        weights: Weights,
        source: Callable[[], WeightSource],
    ) -> ModelSpec:
        config = copy.deepcopy(self.config)
        config.get_text_config().vocab_size = vocab_size
        described = describe(config, self.origin)
        reason = f"{config.model_type} runs through transformers, under data parallelism only"

        def finished(model: TransformersModel) -> nn.Module:
            if self.rope_per_window and (context := original_context(described)):
                model.long_ropes = choose_per_window(model, context)
            return model

        def build_unloaded() -> nn.Module:
            with torch.device("meta"):  # from a copy of the config, because building changes it
                trusted = weights.trust_remote_code
                return finished(build_transformers_model(copy.deepcopy(config), None, trusted))

        overrides = {key: value for key, value in self.overrides.items() if key not in _IDS}
        return ModelSpec(
            lambda: finished(weights.in_transformers_model(source(), config)),
            build_unloaded,
            ParallelPlan(),
            Divisibility(no_tp_reason=reason, no_pp_reason=reason),
            {key: self.text_config[key] for key in _SIZES} | {"vocab_size": vocab_size},
            isolates_documents(config),
            tokenizer,
            described,
            vocab_size,
            widths_of,
            check_weights=source,
            changes={"model.config": overrides or None},
        )


def kind_of(
    section: ModelConfig, origin: str | None, seq_len: int, rope_per_window: bool
) -> NativeKind | TransformersKind:
    """Reads the config in `origin`, or else takes the section's sizes, and applies overrides."""
    settings, overrides = section.settings(), section.config or {}
    if origin:
        config = with_classic_rope(read_config(origin))
        native = config.get("model_type") in FAMILIES and section.implementation == "auto"
        remote = config.get("auto_map") and section.trust_remote_code
        if remote or not native or config.get(USES_TRANSFORMERS):
            overrides = settings | overrides
            loaded = load_transformers_config(origin, overrides, section.trust_remote_code)
            return TransformersKind(loaded, origin, overrides, rope_per_window)
    else:
        config = {"model_type": "llama", "max_position_embeddings": seq_len}
    known = [*ModelConfig.setting_names(), *OPTIONS, "pad_token_id"]
    config = overridden(config | settings, with_classic_keys(overrides), known)
    if not origin:
        architecture_of({"vocab_size": 1} | config)  # report missing sizes before other problems
    return NativeKind(config)
