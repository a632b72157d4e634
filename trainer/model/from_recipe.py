"""Makes the `ModelSpec` of a recipe's model: its config, tokenizer, transforms and first weights.

A checkpoint that has the same tensors as the model is loaded as it is. Any other, such as one with
another adapter, is merged into a plain model first, which the new transforms then start from.
"""

import logging
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from ...checkpointing.checkpoint import Checkpoint
from ...data.reading.revisions import Revisions
from ...data.tokens.tokenizer import Tokenizer
from ..errors import RunError
from . import generation
from .base import BaseFinder, absolute, as_recorded
from .config import ModelConfig
from .hf.kind import ModelRules, TransformersKind
from .names import embedding_and_head
from .plain import NativeKind, kind_of
from .pretrained import read_config
from .saved import MODEL_FOLDER, Adapter, Generation, SavedModel, WeightSource, is_own_module
from .spec import ModelSpec, saved_tokenizer, tokenizer_for
from .transforms.transforms import Transforms, is_added
from .vocabulary import Vocabulary, warn_if_unrelated
from .weights import Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelContext:
    """What a model depends on besides the recipe's `model` section."""

    tokenizer: str | None
    seq_len: int
    seed: int
    cache_dir: Path | None
    revisions: Revisions
    checkpoint: Checkpoint | None  # the one that the job starts from
    finetune_from: Path | None
    is_new_run: bool  # False if `checkpoint` is the run's own
    rules: ModelRules
    image_processor: dict[str, Any] | None


def from_recipe(section: ModelConfig, context: ModelContext) -> ModelSpec:
    """If the section describes no model, the config and the tokenizer are the checkpoint's."""
    checkpoint = context.checkpoint
    saved = SavedModel.read(checkpoint.path) if checkpoint else SavedModel()
    named = section.from_pretrained and as_recorded(section.from_pretrained, saved.base)
    origin = pretrained = named and context.revisions.model(named, section.revision)
    if checkpoint and not origin and "hidden_size" not in section.settings():
        origin = str(checkpoint.path / MODEL_FOLDER)
    kind = kind_of(section, origin, context.seq_len, context.rules)
    if checkpoint and isinstance(kind, TransformersKind) and not is_own_module(checkpoint.path):
        kind = kind.like_stored(read_config(str(checkpoint.path / MODEL_FOLDER)))

    original = _tokenizer(kind.text_config, origin, saved, context)
    vocabulary = Vocabulary(original, saved.added_tokens, section.add_tokens or ())
    tokenizer, ids = vocabulary.tokenizer, vocabulary.ids
    if not origin and isinstance(kind, NativeKind):  # the seed sets every row, so none is lacking
        kind, original = kind.with_defaults_from(tokenizer), tokenizer
    place = {"pretrained": absolute(pretrained), "seed": context.seed}
    initial = vocabulary.weights(kind.text_config, original, **place)
    stored = vocabulary.weights_in(checkpoint)
    vocab_size = (stored or initial).grown_vocab_size

    finder = BaseFinder(absolute(pretrained), context.finetune_from, context.cache_dir)
    weights = Weights(finder, section.trust_remote_code)
    spec = kind.spec(tokenizer, vocab_size, weights, lambda: source())
    _check_sizes(spec, context.seq_len, has_files=bool(origin))

    transforms = Transforms(section.freeze or (), section.lora, ids, context.seed)
    model = transforms.apply(spec.build()) if transforms.changes_anything else None
    adapter = transforms.adapter_of(model) if model else None
    grows = bool(stored and range(*stored.new_rows))
    loads = not grows and (not checkpoint or _fits(checkpoint, saved, model, adapter, ids))
    if checkpoint and adapter and not loads and context.is_new_run:
        log.warning(
            "%s is the base of this run's adapter, so keep it: the run cannot be resumed or "
            "exported without it. If its own run goes on, that run's checkpoint.keep_last may "
            "prune it, so start from a copy",
            checkpoint.path,
        )

    @cache  # and not called before it is needed, as hashing a base may download it
    def source() -> WeightSource:
        if loads and saved.base:
            return finder.find(saved.base)
        found = initial
        if checkpoint and not loads:
            path = checkpoint.path.absolute()
            found = stored or WeightSource(checkpoint=path, vocab_size=vocab_size)
        return finder.signed(found) if adapter else found

    def describe() -> SavedModel:
        overridden = {*saved.overridden, *(section.config or ())}
        overridden |= section.settings().keys() if origin else set()
        base = source() if adapter else None
        return SavedModel(
            adapter=adapter,
            base=base,
            added_tokens=vocabulary.tokens,
            token_ids=ids,
            overridden=sorted(overridden),
        )

    def prompted() -> Generation:
        found = saved.generation or generation.of_pretrained(pretrained, kind.text_config)
        if pretrained and not checkpoint:  # as the harness would prompt that model
            return found.model_copy(update={"prompts_add_bos": original.adds_bos})
        return found

    changes = {
        "model.lora": adapter and adapter.identity(),
        "model.freeze": sorted(section.freeze or ()) or None,
        "model.add_tokens": list(section.add_tokens or ()) or None,
    }
    trains_head = not model or embedding_and_head(model)[1].get_parameter("weight").requires_grad
    all_in_checkpoint = checkpoint and loads and not adapter
    return replace(
        _transformed(spec, transforms) if model else spec,
        check_weights=_nothing if all_in_checkpoint else spec.check_weights,
        changes=spec.changes | changes,
        has_base=bool(adapter),
        loads_checkpoint=loads,
        extends_vocabulary=bool(stored),
        trains_token=lambda token: trains_head or token in ids,
        saved=describe,
        generation=prompted,
    )


def _tokenizer(
    config: dict[str, Any], origin: str | None, saved: SavedModel, context: ModelContext
) -> Tokenizer:
    """Returns the tokenizer, with the template for the sources that name none."""
    named = context.tokenizer and context.revisions.model(context.tokenizer)
    tokenizer = tokenizer_for(named or origin, config)
    if context.image_processor:
        tokenizer = tokenizer.with_image_settings(context.image_processor)
    if named and origin and not context.checkpoint:
        warn_if_unrelated(tokenizer, origin, config)
    if not (context.checkpoint and saved.generation):
        return tokenizer
    if not context.is_new_run:
        kept = saved_tokenizer(context.checkpoint.path / MODEL_FOLDER)
        return tokenizer.with_template(kept.chat_template)
    if named and tokenizer.chat_template:
        return tokenizer
    # A second stage goes on with the template of the first, as it would from the first's export.
    return tokenizer.with_template(saved.generation.chat_template or tokenizer.chat_template)


def _fits(
    checkpoint: Checkpoint,
    saved: SavedModel,
    model: nn.Module | None,
    adapter: Adapter | None,
    ids: tuple[int, ...],
) -> bool:
    """Returns whether the checkpoint's transforms added the tensors that the model's do."""
    stored = {name for name in checkpoint.shapes() if name.startswith("model.") and is_added(name)}
    added = {f"model.{n}" for n, _ in (model.named_parameters() if model else ()) if is_added(n)}
    same_adapter = (saved.adapter and saved.adapter.identity()) == (adapter and adapter.identity())
    return stored == added and same_adapter and (not added or saved.token_ids == ids)


def _transformed(spec: ModelSpec, transforms: Transforms) -> ModelSpec:
    plan = transforms.extend(spec.plan)
    return replace(spec, build=lambda: transforms.apply(spec.build()), plan=plan)


def _check_sizes(spec: ModelSpec, seq_len: int, has_files: bool) -> None:
    assert spec.tokenizer and spec.vocab_size
    # Any other token may be past the vocabulary, as long as the data does not use it.
    if max(spec.tokenizer.bos_id, spec.tokenizer.eos_id) >= spec.vocab_size:
        raise RunError(
            f"data.tokenizer has {spec.tokenizer.vocab_size:,} tokens, but the model's vocabulary "
            f"has {spec.vocab_size:,}; use the model's own tokenizer"
            + ("" if has_files else ", or a larger model.vocab_size")
        )
    context = spec.config.get("max_position_embeddings") or spec.config.get("n_positions")
    if context and seq_len > context:
        raise RunError(
            f"data.seq_len {seq_len} is past the model's context of {context}; shorten it"
            + (", or extend model.max_position_embeddings" if spec.arch else "")
        )


def _nothing() -> None:
    pass
