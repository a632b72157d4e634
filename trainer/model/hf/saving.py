"""Gives a transformers model's weights and config the form that `save_pretrained` writes.

That form is what other programs read, and it may differ from the class's own: Mixtral's files hold
a matrix for each expert. `save_pretrained` needs the whole model in memory. Here its conversions
are run on one layer at a time, as the files are written.
"""

import re
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .lazy import Block, LazyTensor
from .quantized import QUANTIZATION


def as_saved(
    weights: Mapping[str, LazyTensor], lm: Any, dtype: torch.dtype
) -> dict[str, LazyTensor]:
    """Returns the tensors for the files, in the order in which they are cheapest to read.

    `weights` have the names of `lm`, which may be on the meta device.
    """
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    layers: dict[str, list[str]] = {}  # a conversion may join several tensors of one layer
    for name in remove_tied_weights_from_state_dict(lm.state_dict(), lm):
        layer = re.match(r".*?\.\d+\.", name)
        layers.setdefault(layer[0] if layer else "", []).append(name)

    def reverted(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(revert_weight_conversion(lm, tensors))

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    @lru_cache(maxsize=1)
    def read_layer(layer: str) -> dict[str, Tensor]:
        return reverted({name: cast(weights[name][...]) for name in layers[layer]})

    def read(layer: str, key: str, block: Block) -> Tensor:
        return read_layer(layer)[key][block]

    return {
        key: LazyTensor(blank.shape, blank.dtype, partial(read, layer, key))
        for layer, names in layers.items()
        for key, blank in reverted({name: cast(weights[name].blank()) for name in names}).items()
    }


def save_config(lm: Any, dtype: torch.dtype, out: Path) -> None:
    """Writes all that `save_pretrained` would but the weights: the configs, and any custom code."""
    from transformers.dynamic_module_utils import custom_object_save

    _describe_export(lm.config, dtype)
    lm.config.architectures = [type(lm).__name__]
    if lm._auto_class:
        custom_object_save(lm, out, config=lm.config)
    lm.config.save_pretrained(out)
    if lm.can_generate():
        lm.generation_config.save_pretrained(out)


def _describe_export(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for key in [key for key in vars(config) if key == QUANTIZATION or key.startswith("heldout_")]:
        delattr(config, key)
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            _describe_export(part, dtype)
