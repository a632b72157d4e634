"""`ParallelPlan`: how a model says where it can be divided. This folder knows no more of it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.distributed.tensor.parallel import (
    ParallelStyle,
)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the largest stack of layers, less any whose weights are used elsewhere."""
    stacks = [module for module in model.modules() if _is_stack(module)]
    if not stacks:
        return []
    largest = max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()))
    uses = _uses(model)  # FSDP needs every use of a weight in one unit
    return [
        block
        for block in _callable_members(largest)
        if (inside := _uses(block))
        and all(uses[weight] == count for weight, count in inside.items())
    ]


def _is_stack(module: nn.Module) -> bool:
    # A mixed dictionary or sequence is the whole model: the embedding, the layers and the norm.
    alike = len({type(child) for child in module.children()}) == 1
    keyed = isinstance(module, nn.ModuleDict | nn.Sequential)
    return isinstance(module, nn.ModuleList) or (keyed and alike)


def _callable_members(container: nn.Module) -> Iterator[nn.Module]:
    for member in container.children():
        if isinstance(member, nn.ModuleList | nn.ModuleDict):
            yield from _callable_members(member)
        else:
            yield member


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


@dataclass(frozen=True)
class ParallelPlan:
    blocks: Callable[[nn.Module], Iterable[nn.Module]] = repeated_blocks
    """The modules that are each sharded, compiled and recomputed as a unit."""
    tensor: Callable[[nn.Module], dict[str, ParallelStyle]] | None = None
    """For TP: the styles that `parallelize_module` applies to the model, or to one stage of it."""
    keep_stage: Callable[[nn.Module, int, int], None] | None = None
    """For PP: given a copy of the model, a stage and the stage count, removes all other stages."""
    hidden_size: int | None = None
    """For PP: stages pass on one tensor of `[rows, seq_len, hidden_size]`."""
    sequence_parallel: bool = False
    """For PP with TP: whether each TP rank passes on only its part of the sequence."""
    initialize: Callable[[str, Tensor], Tensor] | None = None
    """For a model on the meta device: a tensor's whole value, from its name and a meta tensor.

    It is asked for buffers too. torch's RNG is seeded by the name, alike on every layout.
    """
