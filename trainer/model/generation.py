"""Works out from a run's training data how its model must be prompted, and where it stops."""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from ...data.tokens.corpus import Corpus
from ...data.tokens.tokenizer import Tokenizer
from ..errors import USER_ERRORS
from .pretrained import read_generation_config
from .saved import Generation
from .spec import ModelSpec

log = logging.getLogger(__name__)


def of_pretrained(model: str | None, config: Mapping[str, Any]) -> Generation:
    """Returns the generation settings that `model` came with, or else the ids in its `config`."""
    try:
        settings = read_generation_config(model) if model else {}
    except USER_ERRORS as error:  # training does not need the file
        log.warning("An export will lack the model's generation settings: %s", error)
        settings = {}
    settings.pop("_from_model_config", None)  # it would let config.json replace these settings
    ids = {key: config.get(key) for key in ("bos_token_id", "pad_token_id")}
    settings = {key: value for key, value in ids.items() if value is not None} | settings
    return Generation(config=_stopping_at(settings, _listed(config.get("eos_token_id"))))


def after_training(
    before: Generation, tokenizer: Tokenizer, corpora: Iterable[Corpus]
) -> Generation:
    """Returns `before` with what training on `corpora` teaches, and warns of what is lost."""
    corpora = sorted(corpora, key=lambda corpus: -corpus.total_targets)
    chats = [corpus for corpus in corpora if corpus.chat_template]
    for corpus in chats:
        if not corpus.stop_ids:
            log.warning(
                "%s: the chat template ends a reply with no special token, so `generate` will not "
                "stop there; end it with {{ eos_token }}, or put its marker in model.add_tokens",
                corpus.label,
            )
    adds_bos = before.adds_bos
    if corpora:
        # A template writes its own special tokens. If BOS is one of them, a tokenizer that adds
        # BOS may go on doing so, as Llama's does: `apply_chat_template` does not double it.
        starts = {*(int(c.document(0)[0]) for c in chats), *tokenizer.tokens_around_text[:1]}
        keeps_bos = bool(tokenizer.tokens_around_text) and starts == {tokenizer.bos_id}
        # A processor has the tokenizer add BOS to a chat too, and images can come no other way.
        has_images = any(corpus.has_images for corpus in corpora)
        adds_bos = (len(chats) < len(corpora) and not has_images) or keeps_bos
    own_eos = tokenizer.id_of(tokenizer.special_tokens.get("eos_token", ""))
    stops = [tokenizer.eos_id, *(i for corpus in chats for i in corpus.stop_ids), *_listed(own_eos)]
    return Generation(
        config=_stopping_at(before.config, stops),
        chat_template=chats[0].chat_template if chats else before.chat_template,
        adds_bos=adds_bos,
        # Unless the work began from a pretrained model, it is prompted as its export will be.
        prompts_add_bos=adds_bos if before.prompts_add_bos is None else before.prompts_add_bos,
    )


def stop_ids(generation: Generation) -> tuple[int, ...]:
    return tuple(_listed(generation.config.get("eos_token_id")))


def warn_of_frozen_stops(model: ModelSpec, before: Generation, corpora: Iterable[Corpus]) -> None:
    """A base model's rows for a chat's markers are often all alike, as they were never trained."""
    assert model.tokenizer is not None
    known = stop_ids(before)
    stops = {i for corpus in corpora for i in corpus.stop_ids}
    if frozen := [i for i in sorted(stops) if i not in known and not model.trains_token(i)]:
        log.warning(
            "Replies end with a token that the model did not stop at before, and whose row in the "
            "head is frozen, so it may never learn to stop; train it with model.add_tokens: %s",
            json.dumps([model.tokenizer.decode([i]) for i in frozen], ensure_ascii=False),
        )


def warn_of_other_templates(trained: Generation, corpora: Iterable[Corpus]) -> None:
    others = [c.label for c in corpora if c.is_chat and c.chat_template != trained.chat_template]
    if trained.chat_template and others:
        log.warning(
            "%s does not use the chat template that the model is trained on and exported with; "
            "unless that is meant, give it the same chat_template",
            others[0] + (f", like {len(others) - 1} more," if others[1:] else ""),
        )


def _stopping_at(settings: Mapping[str, Any], ids: Iterable[int]) -> dict[str, Any]:
    stops = list(dict.fromkeys([*_listed(settings.get("eos_token_id")), *ids]))
    return {**settings, "eos_token_id": stops[0] if len(stops) == 1 else stops}


def _listed(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]
