"""Describes a model before it is built, whether it is native, from transformers or a user's own.

All three kinds become a `ModelSpec`, so a job can be checked and planned without loading weights.
"""

import copy
import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...data.tokens.tokenizer import Tokenizer, load_tokenizer
from ..errors import RunError
from ..parallel.copying import copy_model
from ..parallel.layout import Divisibility
from ..parallel.plan import ParallelPlan
from .architecture import FAMILIES, Architecture, Widths, architecture_of, with_classic_rope
from .config import ModelConfig
from .decoder import Decoder, initial_weight
from .decoder_plan import decoder_plan
from .interface import batch_arguments
from .pretrained import PretrainedWeights, read_config
from .transformers_model import (
    USES_TRANSFORMERS,
    build_transformers_model,
    describe,
    isolates_documents,
    load_transformers_config,
    widths_of,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSpec:
    """How to build and divide a model, and what is known of it before it is built."""

    build: Callable[[], nn.Module]  # a new instance at each call
    build_unloaded: Callable[[], nn.Module]  # the same, without reading any weights from files
    plan: ParallelPlan
    divisibility: Divisibility
    identity: dict[str, Any]  # what must match for a checkpoint to be loaded into this model
    isolates_documents: bool  # whether attention stays inside each document of a packed row
    tokenizer: Tokenizer | None
    config: dict[str, Any] = field(default_factory=dict)  # a config.json; empty for a user's model
    vocab_size: int | None = None
    widths: Callable[[nn.Module], Widths | None] = lambda model: None
    arch: Architecture | None = None  # for the native decoder
    check_weights: Callable[[], object] = lambda: None


def from_recipe(
    section: ModelConfig, tokenizer_spec: str | None, seq_len: int, seed: int, saved: Path | None
) -> ModelSpec:
    """Returns the spec of the model that the recipe's `model` section describes.

    `saved` is a checkpoint's model folder. It is used when the recipe describes no model.
    """
    settings = section.settings()
    origin = section.from_pretrained
    if saved and not origin and "hidden_size" not in settings:
        origin = str(saved)
    if origin:
        config = with_classic_rope(read_config(origin)) | settings
    else:
        config = {"model_type": "llama", "max_position_embeddings": seq_len} | settings
        architecture_of({"vocab_size": 1} | config)  # report missing sizes before other problems

    native = config.get("model_type") in FAMILIES and section.implementation == "auto"
    remote = config.get("auto_map") and section.trust_remote_code
    if origin and (remote or not native or config.get(USES_TRANSFORMERS)):
        spec = _from_transformers(section, origin, tokenizer_spec)
    else:
        tokenizer = _tokenizer(tokenizer_spec or origin, config)
        if not origin:
            ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
            config = {"vocab_size": tokenizer.vocab_size} | ids | config
        spec = _native(config, tokenizer, section.from_pretrained, seed)

    assert spec.tokenizer and spec.vocab_size
    tokens = spec.tokenizer
    if (needed := max(tokens.vocab_size, tokens.bos_id + 1, tokens.eos_id + 1)) > spec.vocab_size:
        raise RunError(
            f"data.tokenizer has {needed:,} tokens, but the model's vocabulary has "
            f"{spec.vocab_size:,}; use the model's own tokenizer"
            + ("" if origin else ", or a larger model.vocab_size")
        )
    context = config.get("max_position_embeddings") or config.get("n_positions")
    if context and seq_len > context:
        raise RunError(
            f"data.seq_len {seq_len} is past the model's context of {context}; shorten it"
            + (", or extend model.max_position_embeddings" if spec.arch else "")
        )
    return spec


def from_module(
    model: nn.Module,
    plan: ParallelPlan,
    section: ModelConfig,
    tokenizer_spec: str | None,
    seed: int,
) -> ModelSpec:
    """Returns the spec of a user's own model."""
    settings = section.settings()
    if section.from_pretrained or settings.keys() - {"bos_token_id", "eos_token_id", "vocab_size"}:
        raise RunError("model: the recipe describes a model and Trainer was given one; keep one")
    if plan.initialize is None and any(p.is_meta for p in model.parameters()):
        raise RunError("a model on the meta device needs a ParallelPlan with `initialize`")
    if plan.initialize:
        plan = replace(plan, initialize=partial(_seeded_value, plan.initialize, seed, set()))
    no_stages = "give Trainer a ParallelPlan with `keep_stage` and `hidden_size`"
    return ModelSpec(
        partial(copy_model, model),
        partial(copy_model, model),
        plan,
        Divisibility(
            no_tp_reason=None if plan.tensor else "give Trainer a ParallelPlan with `tensor`",
            no_pp_reason=None if plan.keep_stage and plan.hidden_size else no_stages,
        ),
        {"tensors": _digest({name: list(t.shape) for name, t in model.state_dict().items()})},
        bool(batch_arguments(model)),
        _tokenizer(tokenizer_spec, settings) if tokenizer_spec else None,
        vocab_size=section.vocab_size,
    )


def _seeded_value(
    initialize: Callable[[str, Tensor], Tensor],
    seed: int,
    warned: set[str],
    name: str,
    like: Tensor,
) -> Tensor:
    """Calls a user's `initialize` with the RNG seeded by the tensor's name, and checks the result.

    Each pipeline stage asks for different tensors, so a single stream of random numbers would give
    different weights on different layouts.
    """
    torch.manual_seed(int(_digest([seed, name]), 16))
    value = initialize(name, like)
    if not isinstance(value, Tensor) or value.is_meta or value.shape != like.shape:
        raise RunError(
            f"the plan's initialize must return a real tensor of {list(like.shape)} for {name}; "
            "the one that it is given is on the meta device"
        )
    whole_numbers = not (like.is_floating_point() or like.is_complex())
    if whole_numbers and name not in warned and not value.to(like.dtype).to(value).equal(value):
        warned.add(name)
        log.warning("the plan's initialize gave %s values that %s cannot hold", name, like.dtype)
    return value


def _native(
    config: dict[str, Any], tokenizer: Tokenizer, pretrained: str | None, seed: int
) -> ModelSpec:
    arch = architecture_of(config)

    def build() -> Decoder:
        with torch.device("meta"):
            return Decoder(arch)

    @cache
    def source() -> Callable[[str, Tensor], Tensor]:
        if pretrained:
            return PretrainedWeights(
                pretrained, {n: p.shape for n, p in build().named_parameters()}
            )
        return lambda name, like: initial_weight(name, like.shape, arch.init_std, seed)

    identity = asdict(arch)
    del identity["init_std"]
    # Spelt out, because each family has defaults of its own.
    explicit = {"num_key_value_heads": arch.kv_heads, "head_dim": arch.head_dim}
    return ModelSpec(
        build,
        build,
        decoder_plan(arch.hidden_size, lambda name, like: source()(name, like)),
        Divisibility(arch.kv_heads, arch.layers),
        identity,
        True,
        tokenizer,
        with_classic_rope(config) | explicit | {"tie_word_embeddings": arch.tied},
        arch.vocab_size,
        lambda model: arch.widths(),
        arch,
        source,
    )


def _from_transformers(section: ModelConfig, origin: str, tokenizer_spec: str | None) -> ModelSpec:
    trusted = section.trust_remote_code
    config = load_transformers_config(origin, section.settings(), trusted)
    text = config.get_text_config()
    ids = {key: getattr(text, key, None) for key in ("bos_token_id", "eos_token_id")}
    sizes = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    reason = f"{config.model_type} runs through transformers, under data parallelism only"

    def build_unloaded() -> nn.Module:
        with torch.device("meta"):  # from a copy of the config, because building changes it
            return build_transformers_model(copy.deepcopy(config), None, trusted)

    return ModelSpec(
        lambda: build_transformers_model(config, section.from_pretrained, trusted),
        build_unloaded,
        ParallelPlan(),
        Divisibility(no_tp_reason=reason, no_pp_reason=reason),
        {key: getattr(text, key, None) for key in sizes},
        isolates_documents(config),
        _tokenizer(tokenizer_spec or origin, ids),
        describe(config, origin),
        text.vocab_size,
        widths_of,
    )


def _tokenizer(spec: str | None, config: dict[str, Any]) -> Tokenizer:
    if spec is None:
        raise RunError(
            "data.tokenizer is required for a model built from sizes: a hub id, a path or `bytes`"
        )
    bos, eos = (config.get(f"{role}_token_id") for role in ("bos", "eos"))
    bos, eos = (next(iter(ids), None) if isinstance(ids, list) else ids for ids in (bos, eos))
    tokenizer = load_tokenizer(spec, bos_id=bos, eos_id=eos)
    _ = tokenizer.chat_template  # fetched now, so that no checkpoint waits on the network
    return tokenizer


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
