"""Makes the `ModelSpec` of a recipe's model as its config has it, before any transform.

`NativeKind` and `TransformersKind` answer the same questions, so their caller need not know which
it has.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import torch

from ...data.tokens.tokenizer import Tokenizer
from ..parallel.layout import Divisibility
from .architecture import FAMILIES, OPTIONS, architecture_of, with_classic_rope
from .config import ModelConfig
from .decoder import Decoder
from .decoder_plan import decoder_plan
from .hf.configs import USES_TRANSFORMERS, load_transformers_config
from .hf.kind import ModelRules, TransformersKind
from .limits import check_sizes
from .overrides import overridden, with_classic_keys
from .pretrained import read_config
from .saved import WeightSource
from .spec import ModelSpec
from .weights import Weights


@dataclass(frozen=True)
class NativeKind:
    """A model that runs on heldout's own decoder."""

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


def kind_of(
    section: ModelConfig, origin: str | None, seq_len: int, rules: ModelRules
) -> NativeKind | TransformersKind:
    """Reads the config in `origin`, or else takes the section's sizes, and applies overrides."""
    settings, overrides = section.settings(), section.config or {}
    check_sizes(overrides, "model.config.")
    if origin:
        config = with_classic_rope(read_config(origin))
        check_sizes(config, f'the config.json of "{origin}": ')
        native = config.get("model_type") in FAMILIES and section.implementation == "auto"
        remote = config.get("auto_map") and section.trust_remote_code
        if remote or not native or config.get(USES_TRANSFORMERS):
            overrides = settings | overrides
            loaded = load_transformers_config(origin, overrides, section.trust_remote_code)
            rules = replace(rules, adapter_has_dropout=bool(section.lora and section.lora.dropout))
            return TransformersKind(loaded, origin, overrides, rules, seq_len)
    else:
        config = {"model_type": "llama", "max_position_embeddings": seq_len}
    known = [*ModelConfig.setting_names(), *OPTIONS, "pad_token_id"]
    config = overridden(config | settings, with_classic_keys(overrides), known)
    if not origin:
        architecture_of({"vocab_size": 1} | config)  # report missing sizes before other problems
    return NativeKind(config)
