"""Reads quantized files as ordinary weights, which is what training needs.

A quantized weight is stored as two tensors: its codes, and a scale for each block of them. Here the
pair becomes one tensor under the weight's own name, so nothing later has to know.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import RunError
from ..pretrained import read_config, text_part
from .lazy import Block, LazyTensor, stacked

QUANTIZATION = "quantization_config"


def dequantized(stored: Mapping[str, LazyTensor], model: str) -> dict[str, LazyTensor]:
    """Returns the tensors with each quantized weight and its scales as one ordinary weight.

    `stored` are the tensors in the files of `model`, whose config says how they are encoded.
    """
    config = read_config(model)
    settings = config.get(QUANTIZATION) or text_part(config).get(QUANTIZATION)
    if not settings:
        return dict(stored)
    method, tensors = settings.get("quant_method", "bitsandbytes"), dict(stored)
    if method == "mxfp4":
        for name in (key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")):
            if scales := tensors.pop(f"{name}_scales", None):
                tensors[name] = _from_mxfp4(tensors.pop(f"{name}_blocks"), scales)
    elif method == "fp8":
        tensors = {key: t for key, t in stored.items() if not key.endswith("activation_scale")}
        for name in (key for key, t in stored.items() if t.dtype == torch.float8_e4m3fn):
            scales = tensors.pop(f"{name}_scale_inv", None)
            tensors[name] = _from_fp8(stored[name], scales, settings, f'{name} of "{model}"')
    else:
        raise RunError(
            f'model.from_pretrained: "{model}" is quantized with {method}, and only mxfp4 and fp8 '
            "can be read; start from the model that it was made from"
        )
    return tensors


def _from_mxfp4(blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def read_expert(expert: int) -> Tensor:
        one = (slice(expert, expert + 1),)
        return convert_moe_packed_tensors(blocks[one], scales[one], dtype=torch.float32)[0]

    experts, outputs, groups, pairs = blocks.shape  # a byte holds two codes
    return stacked(torch.Size([experts, groups * pairs * 2, outputs]), torch.float32, read_expert)


def _from_fp8(
    codes: LazyTensor, scales: LazyTensor | None, settings: Mapping[str, Any], what: str
) -> LazyTensor:
    """A scale covers one tile of a matrix, or all of it. Tiles at the edges may be cut short."""
    per_matrix = scales and scales.shape.numel() == codes.shape[:-2].numel()
    tile = codes.shape[-2:] if per_matrix else settings.get("weight_block_size") or (128, 128)
    sizes = [*(1 for _ in codes.shape[:-2]), *tile]
    grid = [-(-length // size) for length, size in zip(codes.shape, sizes, strict=True)]
    if not (scales and scales.dtype.is_floating_point and (per_matrix or [*scales.shape] == grid)):
        raise RunError(
            f"model.from_pretrained: {what} is in fp8, but has no scale_inv of {grid} floats; "
            "start from the model that it was made from"
        )

    def read(block: Block) -> Tensor:
        factors = scales[...].float().reshape(grid)
        for dim, (length, part, size) in enumerate(zip(codes.shape, block, sizes, strict=True)):
            factors = factors.index_select(dim, torch.arange(length)[part] // size)
        return factors.mul_(codes[block].float())

    return LazyTensor(codes.shape, torch.float32, read)
