"""Turns the tensor-parallel plan that a config publishes into torch's styles.

Between the split layers, every TP rank has the whole hidden states, as these plans expect. A module
that the plan leaves out, or gives a style with no counterpart here, stays whole on every rank.
"""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
)

from ...parallel.embedding import vocabulary_parallel_embedding
from .anatomy import name_of
from .model import TransformersModel

_LINEAR_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
}
# A norm that each rank applies to its own heads, so that its gradient is a sum over the ranks.
_ON_SPLIT_HEADS = "replicated_with_grad_allreduce"
# Latent attention's projection, the end of whose output is a rotary key that all heads share.
_SHARED_KEY = "mla_kv_a_proj"


def published_plan(config: Any) -> dict[str, str]:
    return dict(getattr(config.get_text_config(), "base_model_tp_plan", None) or {})


def split_widths(model: TransformersModel) -> dict[str, int]:
    """Returns the width of each layer whose output stays split, by name."""
    return {
        name: module.out_features
        for name, module, style in _planned(model)
        if style == "colwise" and isinstance(module, nn.Linear)
    }


def tensor_styles(model: nn.Module) -> dict[str, ParallelStyle]:
    assert isinstance(model, TransformersModel)
    styles: dict[str, ParallelStyle] = {}
    for name, module, style in _planned(model):
        if style in _LINEAR_STYLES and isinstance(module, nn.Linear):
            styles[name] = _LINEAR_STYLES[style]()
        elif style == _ON_SPLIT_HEADS:
            styles[name] = SequenceParallel(sequence_dim=0, use_local_output=True)
    if model.shortcuts.logits:  # the chunked loss works on each rank's part of the vocabulary
        embedding, head = model.lm.get_input_embeddings(), model.lm.get_output_embeddings()
        if isinstance(embedding, nn.Embedding):
            styles[name_of(embedding, model)] = vocabulary_parallel_embedding(Replicate())
        if isinstance(head, nn.Linear):
            styles[name_of(head, model)] = ColwiseParallel()
    return styles


def complete_styles(model: nn.Module) -> None:
    """Adds what torch's styles cannot say, once `tensor_styles` are applied."""
    assert isinstance(model, TransformersModel)
    for name, module, style in _planned(model):
        if style in _LINEAR_STYLES and style != "colwise" and isinstance(module, nn.Linear):
            module.register_forward_hook(_wait_for_collective)
        if style == _SHARED_KEY:
            owner = model.get_submodule(name.rpartition(".")[0])
            mesh = next(p.device_mesh for p in owner.parameters() if isinstance(p, DTensor))
            width = model.lm.config.get_text_config().qk_rope_head_dim
            module.register_forward_hook(partial(_sum_gradient_of_end, mesh, width))


def _wait_for_collective(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    """A pending result cannot be changed in place, and loses its gradient at a graph break."""
    return output.clone()


def _sum_gradient_of_end(mesh: DeviceMesh, width: int, _: Any, __: Any, output: Tensor) -> Tensor:
    end = DTensor.from_local(output[..., -width:], mesh, [Replicate()], run_check=False)
    return torch.cat([output[..., :-width], end.to_local(grad_placements=[Partial()])], dim=-1)


def _planned(model: TransformersModel) -> Iterator[tuple[str, nn.Module, str]]:
    """Yields the name, the module and the style of each module that the published plan names."""
    plan, decoder = published_plan(model.lm.config), (model.layers_name or "").rpartition(".")[0]
    for name, module in model.lm.get_submodule(decoder).named_modules():
        for pattern, style in plan.items():
            if fnmatchcase(name, pattern) and name.count(".") == pattern.count("."):
                yield f"lm.{decoder}.{name}", module, style
                break
