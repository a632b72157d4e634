"""Finds the same things in the native decoder and in a transformers model, whose names differ."""

from typing import Any

from torch import nn

from .decoder import Decoder

_WRAPPED = "lm."  # `TransformersModel` holds the model under this name


def hugging_face_name(name: str) -> str:
    """Returns the name that transformers gives to one of a model's modules or parameters."""
    if name.startswith(_WRAPPED):
        return name.removeprefix(_WRAPPED)
    return name if name.startswith("lm_head") else f"model.{name}"


def embedding_and_head(model: Any) -> tuple[nn.Module, nn.Module]:
    embedding = (
        model.embed_tokens if isinstance(model, Decoder) else model.lm.get_input_embeddings()
    )
    assert embedding is not None
    return embedding, head_of(model)


def head_of(model: Any) -> Any:
    return model.lm_head if isinstance(model, Decoder) else model.lm.get_output_embeddings()


def defers_logits(model: Any) -> bool:
    return isinstance(model, Decoder) or model.shortcuts.logits is not None
