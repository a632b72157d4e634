"""Gives a vision-language model the images of its packed rows, and keeps its ranks in step."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .anatomy import text_model
from .building import sees_images

# The arguments of a model's `forward` that no batch may set.
_RESERVED = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels"}


def extra_names(lm: Any) -> set[str]:
    """Returns the names under which the model takes images and what describes them."""
    return _parameters(lm.forward) - _RESERVED if sees_images(lm.config) else set()


def image_arguments(
    lm: Any, extras: Mapping[str, Tensor], tokens: Tensor, positions: Tensor | None, has_tower: bool
) -> dict[str, Tensor]:
    """Returns the model's arguments for rows with images. `positions` is given if they are packed.

    A later pipeline stage gets no pixels, but it needs the rest for its positions and masks.
    """
    if not any(tensor.is_floating_point() for tensor in extras.values()):
        return {}
    arguments = {k: v for k, v in extras.items() if has_tower or not v.is_floating_point()}
    if number := getattr(lm.base_model, "get_rope_index", None):
        # Qwen gives an image's tokens their places in its grid, and counts on along the whole row.
        wanted = {name: extras[name] for name in _parameters(number) & extras.keys()}
        places = number(input_ids=tokens, **wanted)[0]  # [axes, rows, width]
        if positions is not None:
            starts = torch.arange(tokens.shape[1], device=tokens.device) - positions
            places = places - places.gather(2, starts.expand_as(places))
        arguments["position_ids"] = places
    return arguments


def reaching_tower(lm: Any) -> RemovableHandle:
    """Until the handle is removed, the embeddings depend on the weights outside the language model.

    Only a zero is added to them. But FSDP needs the same backward pass on every rank, whichever of
    them had an image: through every layer, and then to the same weights.
    """
    language = {*text_model(lm).parameters(), *lm.get_output_embeddings().parameters()}
    weights = [p for p in lm.parameters() if p.requires_grad and p not in language]

    def add_zero(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output + sum(weight.flatten()[:0].sum().to(output.dtype) for weight in weights)

    handle: RemovableHandle = lm.get_input_embeddings().register_forward_hook(add_zero)
    return handle


def _parameters(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)
