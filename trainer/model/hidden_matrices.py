"""Finds a model's hidden matrices: the weights that map one vector of features to another.

Tables that are looked up, and classifiers with a row for each token or expert, are not among them.
They are found by structure and by PyTorch's usual names, in any family or a user's own module.
"""

import re
from collections.abc import Iterator

from torch import Tensor, nn

from .interface import CachingModel
from .names import head_of
from .spec import ModelSpec
from .transforms import lora

# How the name of a module, or of its class, ends if it embeds its input or routes it to experts.
_EMBEDS_OR_ROUTES = re.compile(r"(embed|embeddings?|embedder|router)$", re.IGNORECASE)


def hidden_matrices(model: nn.Module, spec: ModelSpec) -> set[str]:
    """Returns the names of the hidden matrices, of stacks of them, and of their LoRA adapters."""
    others = {*_embeddings_and_named_routers(model), *_routers_beside_experts(model)}
    # By identity, so that a head which is tied to an embedding is known as the same weight.
    excluded = {id(weight) for layer in others for weight in layer.parameters()}
    layers = [layer for layer in model.modules() if layer not in others]
    weights = [(layer, weight) for layer in layers for weight in _matrices_of(layer)]
    excluded.add(id(_head_weight(model, spec, weights)))
    hidden = set[int]()
    for layer, weight in weights:
        if id(weight) not in excluded:
            adapters = (getattr(layer, name) for name in (lora.A, lora.B) if hasattr(layer, name))
            hidden.update(map(id, (weight, *adapters)))
    return {name for name, parameter in model.named_parameters() if id(parameter) in hidden}


def _matrices_of(layer: nn.Module) -> Iterator[Tensor]:
    """Yields the layer's own parameters that it multiplies by.

    torch and transformers have `weight` in the name of each of those. A parameter of two dimensions
    without it is usually a table, such as learned positions or a state-space layer's decay rates.
    """
    is_norm = "Norm" in type(layer).__name__ and not any(True for _ in layer.children())
    for name, parameter in layer.named_parameters(recurse=False):
        is_matrix = parameter.ndim == 2 and "weight" in name and not is_norm
        if (is_matrix or _is_stack(layer, parameter)) and min(parameter.shape[-2:]) > 1:
            yield parameter


def _is_stack(layer: nn.Module, parameter: Tensor) -> bool:
    """Whether the parameter has one matrix for each expert, unlike a convolution's kernel."""
    is_experts = hasattr(layer, "num_experts") or "Experts" in type(layer).__name__
    return is_experts and parameter.ndim == 3


def _embeddings_and_named_routers(model: nn.Module) -> Iterator[nn.Module]:
    """Only its name tells a linear layer that embeds an image's patches from a hidden one."""
    for name, module in model.named_modules():
        named = name and any(map(_EMBEDS_OR_ROUTES.search, (name, type(module).__name__)))
        if named or isinstance(module, nn.Embedding | nn.EmbeddingBag):
            yield module


def _routers_beside_experts(model: nn.Module) -> Iterator[nn.Module]:
    """Yields each module beside a layer's experts whose matrices have one row for each expert."""
    for parent in model.modules():
        counts = {_count_of_experts(name, child) for name, child in parent.named_children()}
        counts.add(_count_of_experts("", parent))
        for child in parent.children() if any(counts) else ():
            shapes = [weight.shape for part in child.modules() for weight in _matrices_of(part)]
            if shapes and all(len(shape) == 2 and shape[0] in counts for shape in shapes):
                yield child


def _count_of_experts(name: str, module: nn.Module) -> int:
    if name == "experts" and isinstance(module, nn.ModuleList | nn.ModuleDict):
        return len(module)
    return next((len(p) for p in module.parameters(recurse=False) if _is_stack(module, p)), 0)


def _head_weight(
    model: nn.Module, spec: ModelSpec, weights: list[tuple[nn.Module, Tensor]]
) -> Tensor | None:
    """Returns the output head's weight.

    In a user's module, that is the last matrix outside the repeated blocks with an output for each
    token. There is none if the module multiplies by its embedding's weight.
    """
    if isinstance(model, CachingModel):
        return getattr(head_of(model), "weight", None)
    blocks = spec.plan.blocks(model)
    inside = {part for block in blocks for child in block.children() for part in child.modules()}
    tables = [len(table.weight) for table in model.modules() if isinstance(table, nn.Embedding)]
    tokens = spec.vocab_size or (spec.tokenizer.vocab_size if spec.tokenizer else 0)
    tokens = tokens or max(tables, default=0)
    for layer, weight in reversed(weights):
        # A layer of another class may store its matrix either way round.
        for outputs in weight.shape[: 1 if isinstance(layer, nn.Linear) else 2]:
            # A head may be padded beyond the vocabulary, but so may a wide layer before it.
            fits = outputs in (tokens, *tables) or weight is weights[-1][1]
            if fits and outputs >= tokens and layer not in inside:
                return weight
    return None
