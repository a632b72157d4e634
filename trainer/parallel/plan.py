"""Defines `ParallelPlan`, which tells this folder all that it knows about dividing a model."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the layers in the model's largest stack, except any with weights used elsewhere."""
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
    # A ModuleDict or Sequential of mixed types is the whole model: embedding, layers and norm.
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
    """Says how a model can be divided among ranks. Data parallelism needs only the defaults."""

    blocks: Callable[[nn.Module], Iterable[nn.Module]] = repeated_blocks
    """Returns the modules that are each sharded, compiled and recomputed as a unit."""
    tensor: Callable[[nn.Module], dict[str, ParallelStyle]] | None = None
    """For TP: returns the styles for `parallelize_module`, given the model or one stage of it."""
    keep_stage: Callable[[nn.Module, int, int], None] | None = None
    """For PP: given a copy of the model, a stage and the stage count, removes all other stages."""
    hidden_size: int | None = None
    """For PP: each stage sends the next one a tensor of shape `[rows, seq_len, hidden_size]`."""
    sequence_parallel: bool = False
    """For PP with TP: whether each TP rank passes on only its part of the sequence."""
    initialize: Callable[[str, Tensor], Tensor] | None = None
    """For a model on the meta device: returns a tensor's whole, unsharded initial value.

    It is called for parameters and buffers, with the name and a meta tensor of the same shape and
    dtype. torch's RNG is first seeded from the name, so every layout gets the same values.
    """
    after_tensor: Callable[[nn.Module], None] | None = None
    """For TP: is given the model once its styles are applied, to place any parameter otherwise."""
    experts: Callable[[nn.Module], Iterable[nn.Module]] | None = None
    """For EP: returns the modules that each hold one layer's experts, given the model or a stage.

    Such a module has a `num_experts`, and its own parameters stack the experts on dimension 0. It
    is called with `[tokens, hidden]` states, and `[tokens, top_k]` expert indices and weights.
    """
