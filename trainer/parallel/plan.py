"""How to divide a model among ranks. The native decoder's plan is an ordinary one."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)

from ..model.decoder import Decoder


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


def decoder_plan(hidden_size: int, initialize: Callable[[str, Tensor], Tensor]) -> ParallelPlan:
    return ParallelPlan(repeated_blocks, _tensor_styles, _keep_stage, hidden_size, True, initialize)


def layers_of_stage(layers: int, stage: int, stages: int) -> range:
    """Spare layers go to the middle first, as the ends also run the embedding and the loss."""
    each, spare = divmod(layers, stages)
    heavier = [*range(1, stages - 1), 0][:spare]
    start = stage * each + sum(index < stage for index in heavier)
    return range(start, start + each + (stage in heavier))


def _keep_stage(model: nn.Module, stage: int, stages: int) -> None:
    assert isinstance(model, Decoder)
    kept = layers_of_stage(model.arch.layers, stage, stages)
    model.layers = nn.ModuleDict({str(index): model.layers[str(index)] for index in kept})
    if stage > 0:
        model.embed_tokens = None
    if stage < stages - 1:
        model.norm = model.lm_head = None


def _tensor_styles(model: nn.Module) -> dict[str, ParallelStyle]:
    """Between blocks, and in the norms, each rank holds its own part of the sequence."""
    assert isinstance(model, Decoder)
    whole_sequence = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    styles: dict[str, ParallelStyle] = {
        "layers.*.input_layernorm": SequenceParallel(),
        "layers.*.self_attn": whole_sequence,
        "layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "layers.*.self_attn.o_proj": RowwiseParallel(output_layouts=Shard(1)),
        "layers.*.post_attention_layernorm": SequenceParallel(),
        "layers.*.mlp": whole_sequence,
        "layers.*.mlp.gate_proj": ColwiseParallel(use_local_output=False),
        "layers.*.mlp.up_proj": ColwiseParallel(use_local_output=False),
        "layers.*.mlp.down_proj": RowwiseParallel(output_layouts=Shard(1)),
    }
    if model.arch.qk_norm:  # sharded by head
        styles["layers.*.self_attn.[qk]_norm"] = SequenceParallel(
            sequence_dim=2, use_local_output=True
        )
    if model.embed_tokens is not None:
        styles["embed_tokens"] = _SplitEmbedding(input_layouts=Replicate(), output_layouts=Shard(1))
    if model.lm_head is not None:
        styles |= {"norm": SequenceParallel(), "lm_head": ColwiseParallel()}
    return styles


class _SplitEmbedding(RowwiseParallel):
    """Looks tokens up in this rank's rows alone.

    DTensor's own lookup makes the whole table's gradient on every rank: 6 GB for Llama 70B.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.forward = partial(_look_up, module)
        return super()._apply(module, device_mesh)


def _look_up(embedding: nn.Module, ids: DTensor) -> DTensor:
    table, mesh = embedding.weight, ids.device_mesh
    assert isinstance(table, DTensor)
    rows = table.to_local()
    first_token = math.ceil(len(table) / mesh.size()) * mesh.get_local_rank()
    index = ids.to_local() - first_token
    mine = (index >= 0) & (index < len(rows))
    found = torch.where(mine[..., None], F.embedding(index * mine, rows), 0)
    return DTensor.from_local(found, mesh, [Partial()], run_check=False)
