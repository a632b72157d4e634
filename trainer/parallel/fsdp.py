"""Shards a stage's weights over the ranks that split the batch or the row, with FSDP2."""

from functools import partial

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from .layout import Layout
from .mesh import Mesh
from .stage import Stage

_WORTH_RECLAIMING = 2**23  # bytes of a block's weights, which FSDP frees after running it


def reshards_blocks(layout: Layout) -> bool:
    # Resharding after forward would make a pipeline gather the weights for each micro-batch.
    return layout.pp == 1 and layout.dp_shard > 1


def apply_fsdp(
    stage: Stage, blocks: list[nn.Module], experts: list[nn.Module], mesh: Mesh, dtype: torch.dtype
) -> None:
    """Makes each block, and then the stage as the root, an FSDP unit.

    Every layout of several ranks uses FSDP, even with one replica, so that precision and gradients
    are handled in one way. Under EP, a layer's experts are a unit of their own, as only the ranks
    that hold the same experts can shard them.
    """
    precision = MixedPrecisionPolicy()
    if dtype == torch.bfloat16:
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    # The root stays gathered after forward, because the backward pass needs it first.
    reshard = reshards_blocks(mesh.layout)
    stacked = {id(weight) for module in experts for weight in module.parameters()}
    units = [(module, mesh.expert_data_parallel) for module in experts if mesh.layout.ep > 1]
    for module, ranks in units + [(module, mesh.data_parallel) for module in (*blocks, stage)]:
        unit = fully_shard(
            module,
            mesh=ranks,
            shard_placement_fn=partial(_fsdp_placement, stacked, ranks.shape[-1]),
            mp_policy=precision,
            reshard_after_forward=reshard and module is not stage,
        )
        # Gradients are summed, and divided once by the global count of targets.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    for block in blocks if reshard else ():
        if sum(weight.nbytes for weight in block.parameters()) >= _WORTH_RECLAIMING:
            block.register_forward_hook(lambda *_: mesh.device.reclaim())


def _fsdp_placement(stacked: set[int], ranks: int, weight: nn.Parameter) -> Shard:
    """Cuts stacked experts across, if they do not divide among the ranks.

    FSDP pads dimension 0, so 8 experts on 64 ranks would take eight times their memory.
    """
    if id(weight) not in stacked:
        return Shard(0)
    sizes = (weight.to_local() if isinstance(weight, DTensor) else weight).shape
    return Shard(next((dim for dim, size in enumerate(sizes) if size % ranks == 0), 0))
