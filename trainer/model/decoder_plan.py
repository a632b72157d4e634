"""The native decoder's `ParallelPlan`: its TP styles, and how its layers form pipeline stages."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)

from ..parallel.embedding import vocabulary_parallel_embedding
from ..parallel.plan import ParallelPlan, repeated_blocks
from .decoder import Decoder


def decoder_plan(hidden_size: int, initialize: Callable[[str, Tensor], Tensor]) -> ParallelPlan:
    return ParallelPlan(repeated_blocks, _tensor_styles, _keep_stage, hidden_size, True, initialize)


def layers_of_stage(layers: int, stage: int, stages: int) -> range:
    """Returns the indices of the layers that pipeline stage `stage` holds.

    If the layers do not divide evenly, the middle stages get the spare ones first, because the
    first stage also runs the embedding and the last also runs the loss.
    """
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
    """Returns the TP style of each module.

    The styles use sequence parallelism: between blocks, and in the norms, each rank holds only its
    own part of the sequence.
    """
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
        styles["embed_tokens"] = vocabulary_parallel_embedding(output_layout=Shard(1))
    if model.lm_head is not None:
        styles |= {"norm": SequenceParallel(), "lm_head": ColwiseParallel()}
    return styles
