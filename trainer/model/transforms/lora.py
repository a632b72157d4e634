"""LoRA: leaves a linear layer's weight W as it is, and trains a low-rank update to it instead.

The layer computes `x W' + scale · x A' B'`, where A is `[rank, inputs]` and B is `[outputs, rank]`.
B starts at zero, so training starts from the model's own output. A and B are parameters of the
layer itself, added to its output by a hook. So every other name stays, whatever the layer's class.
"""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from ...errors import RunError
from ...parallel.sharding import local_shard
from ..config import ALL_LINEAR
from ..decoder import generator_for
from ..names import embedding_and_head, hugging_face_name

A, B = "lora_A", "lora_B"


def is_transposed(layer: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, which stores its weight as `[inputs, outputs]`."""
    return type(layer).__name__ == "Conv1D"


def linear_layers(model: nn.Module, targets: Sequence[str]) -> dict[str, nn.Module]:
    """Returns the layers that `targets` choose, by their names in `model`."""
    _, head = embedding_and_head(model)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if layer is not head and _takes_adapter(model, name)
    }

    def chooses(target: str, name: str) -> bool:
        return target == ALL_LINEAR or fnmatchcase(f".{hugging_face_name(name)}", f"*.{target}")

    for target in targets:
        if not any(chooses(target, name) for name in layers):
            endings = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise RunError(
                f'model.lora.targets: "{target}" names no linear layer; list some of '
                f"[{', '.join(endings)}]. Stacked experts, the embedding and the head take no "
                "adapter, but model.add_tokens trains some rows of the last two"
            )
    return {name: layer for name, layer in layers.items() if any(chooses(t, name) for t in targets)}


def _takes_adapter(model: nn.Module, name: str) -> bool:
    owner, _, attribute = name.rpartition(".")
    layer = model.get_submodule(name)
    # Some routers of experts subclass Linear, but return their choices and not the product.
    routes = type(layer).__name__.endswith("Router")
    # Mamba's fused kernel reads this weight without calling its layer, so PEFT refuses it.
    fused = attribute == "out_proj" and type(model.get_submodule(owner)).__name__.endswith("Mixer")
    return (isinstance(layer, nn.Linear) or is_transposed(layer)) and not (routes or fused)


def add_adapter(layer: nn.Module, rank: int, scale: float, dropout: float) -> None:
    """Gives `layer` its A and B. Their values are left for `initial_value` to set."""
    weight = layer.get_parameter("weight")
    outputs, inputs = weight.T.shape if is_transposed(layer) else weight.shape
    layer.register_parameter(A, nn.Parameter(weight.new_empty(rank, inputs)))
    layer.register_parameter(B, nn.Parameter(weight.new_empty(outputs, rank)))
    vars(layer).update(lora_scale=scale, lora_dropout=dropout)
    layer.register_forward_hook(_add_update)


def _add_update(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    x, rate = inputs[0], vars(layer)["lora_dropout"]
    if rate and layer.training:
        # Drawn for the local shard, because DTensor cannot draw random numbers on a CPU.
        mask = F.dropout(torch.ones_like(local_shard(x)), rate)
        if isinstance(x, DTensor):
            place = x.device_mesh, x.placements
            mask = DTensor.from_local(mask, *place, shape=x.shape, stride=x.stride())
        x = x * mask
    narrow = F.linear(x, getattr(layer, A)) * vars(layer)["lora_scale"]
    return output + F.linear(narrow, getattr(layer, B))


def initial_value(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Returns A or B, unsharded, from the distribution that PEFT uses. No layout can change it."""
    if name.endswith(B):
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    generator = generator_for(hugging_face_name(name), seed)
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)


def tensor_parallel_placements(layer: nn.Module) -> Iterator[tuple[str, Placement]]:
    """Divides A or B along the side on which W is divided, and gives every rank the other one."""
    if hasattr(layer, A) and isinstance(layer.weight, DTensor):
        by_output = layer.weight.placements[0].is_shard(0)
        yield A, Replicate() if by_output else Shard(1)
        yield B, Shard(0) if by_output else Replicate()


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float, transposed: bool) -> Tensor:
    update = scale * b @ a
    return weight + (update.T if transposed else update)
