"""Estimates a rank's peak GPU memory in training from sizes alone, without running the model.

Memory rises and falls within a step. So the estimate adds up the tensors that are alive at each
moment that could be the peak, and takes the largest sum. The tests compare the estimate with the
tensors that real runs allocate.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..devices.cuda import Cuda, flash_attention_takes
from ..model.architecture import Widths
from ..model.decoder_plan import layers_of_stage
from ..model.document_bounds import tile_shape
from ..parallel.blocks import Execution
from ..parallel.context import CHUNKS_PER_RANK
from ..parallel.experts import REHEARSED_IMBALANCE
from ..parallel.layout import Layout
from ..parallel.matrix_schedule import HELD_PER_ROUND, OWNED_PER_ROUND
from .batch_plan import BatchPlan

BATCH_BYTES = 4 * 8  # per token: its input, target, position and document id, each an int64


@dataclass(frozen=True)
class Trained:
    """Which of the model's weights are trained."""

    of_blocks: float  # the share of the layers' parameters
    of_others: float
    head: bool  # whether the loss computes the head's gradient
    has_base: bool  # whether the frozen weights are held in the compute dtype
    by_muon: float = 0  # the share of the trained parameters, which have one moment and not two
    largest_matrix: int = 0  # the values in the largest matrix that Muon works on


@dataclass(frozen=True)
class Sizes:
    """The sizes of the model, and of the micro-batch that needs the most memory."""

    widths: Widths
    layers: int
    block_parameters: float  # of one layer
    other_parameters: int  # the embedding, the last norm and the head
    trained: Trained
    rows: int
    row_length: int
    documents: int
    expert_parameters: float = 0  # those of `block_parameters` that EP divides


class Peak(NamedTuple):
    """A rank's memory at its peak, in bytes, broken down by what it is used for."""

    state: float  # the weights' and the optimizer's shards
    activations: float  # what grows with the micro-batch
    working: float  # gradients, gathered or cast weights, and the buffers of collectives

    @property
    def total(self) -> float:
        return self.state + self.activations + self.working


def peak_memory(
    sizes: Sizes, layout: Layout, plan: BatchPlan, execution: Execution, pipeline_rank: int
) -> Peak:
    sizes = _of_one_rank(sizes, layout)
    widths, stages = sizes.widths, layout.stages_on(pipeline_rank)
    size, exact = execution.dtype.itemsize, execution.master_dtype.itemsize  # bytes in a value
    has_first, has_last = 0 in stages, layout.stages - 1 in stages
    pipelined, under_fsdp = layout.pp > 1, layout.world_size > 1
    layers = sum(len(layers_of_stage(sizes.layers, stage, layout.stages)) for stage in stages)
    steps, tokens = plan.micro_steps(plan.global_batch_size), sizes.rows * sizes.row_length

    # Counts of this rank's parameters, before FSDP shards them.
    block, head = sizes.block_parameters / layout.tp, widths.vocabulary * widths.hidden / layout.tp
    ends = head * (has_first + has_last) if pipelined else sizes.other_parameters / layout.tp
    parameters = block * layers + ends
    trained_block, trained_ends = block * sizes.trained.of_blocks, ends * sizes.trained.of_others
    trained = trained_block * layers + trained_ends
    # FSDP shards a rank's experts over fewer ranks, so EP leaves the shards as large as they were.
    elsewhere = sizes.expert_parameters * (layout.ep - 1) * layers / layout.tp
    frozen_size = size if sizes.trained.has_base else exact
    head *= sizes.trained.head  # from here on, only its gradient is counted

    # Activations, at the moment when the most forward passes are waiting for their backward pass.
    kept, remade = _kept_per_token(widths, sizes.row_length, layout, execution)
    in_flight = _stages_in_flight(layout, steps, pipeline_rank)
    # A pipeline schedule keeps every tensor that it receives in a step. An interleaved schedule
    # also keeps every tensor that it sends.
    messages = steps * (2 * len(stages) - has_first - has_last) * (1 + layout.interleaved)
    buffers = messages * size * tokens * widths.hidden / layout.tp
    activations = in_flight * layers / len(stages) * tokens * kept + buffers
    if widths.own_attention:  # its mask
        activations += size * tokens * sizes.row_length
    activations += tokens * (BATCH_BYTES * steps + exact * widths.head_dim)  # and RoPE's table
    backward = tokens * remade + _backward_of_block(sizes, layout, execution)

    # Copies of the weights in the compute dtype: gathered by FSDP, or else cast by autocast.
    shard = exact * (trained + elsewhere * sizes.trained.of_blocks) / layout.dp_shard
    frozen = parameters - trained + elsewhere * (1 - sizes.trained.of_blocks)
    state = (3 - sizes.trained.by_muon) * shard + frozen_size * frozen / layout.dp_shard
    resharded = layout.dp_shard > 1 and not pipelined  # so only the block in use is gathered
    gathered = size * (ends + block if resharded else parameters) if under_fsdp else 0
    cast = trained_block if sizes.trained.has_base else block
    cast *= 0 if under_fsdp or size == exact else size
    cast *= layers if execution.recompute == "none" else 1

    # Gradients. A pipeline holds them unsharded, and reduces them once at the end of the step.
    gradients = exact * trained if pipelined else shard
    earlier = gradients if steps * len(stages) > in_flight else 0  # from earlier micro-batches
    of_blocks = earlier or gradients * (1 - trained_ends / max(1, trained))
    of_head = has_last * head * (size if under_fsdp else exact)
    reducing = trained_block * (size + exact * (not pipelined)) + block * 2 * size * resharded
    reducing *= under_fsdp

    held = gathered + cast + earlier
    moments = [  # the candidates for the peak, each as (activations, working memory)
        *(
            (activations + a, held + w)
            for a, w in (_loss(sizes, layout, execution) if has_last else [])
        ),
        # The backward pass through the last block, and through the first.
        (activations + backward, held + reducing + of_head),
        (buffers + tokens * kept + backward, gathered + of_blocks + reducing + of_head),
    ]
    # The gradients of the embedding and the head, as they are summed or reduced.
    if pipelined:
        in_transit = exact * max(trained_ends, trained_block) * (1 + 1 / layout.dp_shard)
        moments.append((buffers, gathered + gradients + in_transit))
    elif under_fsdp:
        moments.append(
            (0, gathered + of_blocks + exact * (trained_ends + trained_block * resharded))
        )
    else:
        moments.append((0, of_blocks + of_head + exact * head))
    moments.append((0, shard + size * _muon_buffers(sizes.trained, shard / exact, layout)))
    return Peak(state, *max(moments, key=sum))


def _muon_buffers(trained: Trained, shard: float, layout: Layout) -> float:
    """Returns the values in Muon's buffers, for a rank whose trained shards have `shard` values."""
    held = shard * trained.by_muon
    owned = max(trained.largest_matrix, min(held / layout.dp_replicate, OWNED_PER_ROUND))
    messages = (owned + min(held, HELD_PER_ROUND)) * (layout.world_size > layout.pp)
    # Newton-Schulz takes one shape at a time, with a second copy and two Gram matrices.
    return owned + max(messages, owned + trained.largest_matrix)


def _of_one_rank(sizes: Sizes, layout: Layout) -> Sizes:
    """Leaves a rank its own tokens of each row under CP, and its own experts under EP."""
    experts = sizes.expert_parameters / layout.ep
    return replace(
        sizes,
        widths=replace(sizes.widths, mlp=sizes.widths.mlp * min(layout.ep, REHEARSED_IMBALANCE)),
        block_parameters=sizes.block_parameters - sizes.expert_parameters + experts,
        expert_parameters=experts,
        row_length=math.ceil(sizes.row_length / layout.cp),
        documents=math.ceil(sizes.documents / layout.cp),
    )


def _keys_per_token(widths: Widths, layout: Layout, execution: Execution) -> float:
    """Returns the most keys that attention is given for each of this rank's tokens."""
    # Under CP, FlashAttention is given the keys up to the end of each of a rank's two chunks.
    return layout.cp + 0.5 * (layout.cp > 1 and _flash(widths, execution))


def _kept_per_token(
    widths: Widths, length: int, layout: Layout, execution: Execution
) -> tuple[float, float]:
    """Returns the bytes per token that a block saves for backward, and the bytes it recomputes."""
    size, exact, hidden = execution.dtype.itemsize, execution.master_dtype.itemsize, widths.hidden
    tp, seen = layout.tp, _keys_per_token(widths, layout, execution)
    queries, keys, mlp = widths.queries / tp, widths.keys / tp, widths.mlp / tp
    attention = 2 * queries + 2 * (queries if widths.own_attention else keys * seen)
    # Under TP, a native norm's input is this rank's part of the sequence. Its output is gathered.
    normed = 2 * hidden / (tp if widths.native else 1) + (queries + keys) * widths.head_norms
    if execution.compile:  # compiled code recomputes elementwise results instead of saving them
        everything = size * (normed + 2 * hidden + attention + 3 * mlp)
    else:
        everything = (exact + size) * normed + size * (2 * hidden + attention + 4 * mlp)
    if widths.whole_scores:  # the attention scores and their softmax
        everything += (2 * size + exact) * length * widths.queries / widths.head_dim
    block_input = size * hidden / tp
    if execution.recompute == "selective":
        inner = size * 2 * (queries + keys + mlp)
        # Attention's output is saved too, and the MLP's unless compiled. TP does not divide them.
        return block_input + inner + size * hidden * (
            1 if execution.compile else 2
        ), everything - inner
    return (
        (everything, 0)
        if execution.recompute == "none"
        else (block_input, everything - block_input)
    )


def _backward_of_block(sizes: Sizes, layout: Layout, execution: Execution) -> float:
    """Returns the most bytes that temporary gradients take in one block's backward pass."""
    widths, size, tokens = sizes.widths, execution.dtype.itemsize, sizes.rows * sizes.row_length
    tp, exact = layout.tp, execution.master_dtype.itemsize
    # How many gradients of the whole sequence's hidden states are alive at once.
    whole = 4 if tp > 1 and execution.compile else 2
    through_mlp = size * tokens * (2 * widths.mlp / tp + whole * widths.hidden)
    if widths.own_attention:
        return through_mlp
    through_attention: float
    if _flash(widths, execution):
        # FlashAttention sums the queries' gradient in fp32, with 128 spare tokens per document.
        through_attention = (4 * (tokens + 128 * sizes.documents) + size * tokens) * widths.queries
    else:  # a tile's weights and their gradient
        rows, queries, keys = tile_shape(sizes.row_length, sizes.row_length * layout.cp)
        if layout.cp > 1:  # a tile stays inside a chunk
            queries = min(queries, math.ceil(sizes.row_length / CHUNKS_PER_RANK))
        scores = min(rows, sizes.rows) * queries * keys * widths.queries / widths.head_dim
        through_attention = exact * (2 * scores + 2 * tokens * widths.queries)
    if layout.cp > 1:  # the gradients of whole rows' keys and values, and a copy to send
        through_attention += 4 * size * tokens * layout.cp * widths.keys
    return max(through_mlp, (through_attention - 3 * size * tokens * widths.mlp) / tp)


def _loss(sizes: Sizes, layout: Layout, execution: Execution) -> list[tuple[float, float]]:
    """Returns the bytes of (activations, copies of the head) at each memory peak in the loss."""
    widths, size, exact = sizes.widths, execution.dtype.itemsize, execution.master_dtype.itemsize
    tokens, vocabulary = sizes.rows * sizes.row_length, math.ceil(widths.vocabulary / layout.tp)
    logits, head = tokens * vocabulary, vocabulary * widths.hidden
    hidden = tokens * widths.hidden * (2 * size + (exact + size) / layout.tp)
    cast = size * head if size < exact and layout.world_size == 1 else 0
    if not sizes.trained.head:
        cast, head = cast * (not sizes.trained.has_base), 0
    if widths.whole_logits:  # the log-softmax, its gradient and that of the logits
        return [(hidden + 3 * exact * logits, cast)]
    chunk = logits / math.ceil(logits / Cuda.logits_per_chunk)
    softmax = size if execution.compile else size + 1 + 3 * exact
    product = size * head if size < exact else 0
    weights = cast + exact * head
    return [(hidden + softmax * chunk, weights), (hidden + size * chunk, weights + product)]


def _stages_in_flight(layout: Layout, steps: int, pipeline_rank: int) -> int:
    """Returns the most forward passes that wait for their backward pass on this rank at once.

    One micro-batch going through one stage counts as one forward pass.
    """
    later_ranks = layout.pp - 1 - pipeline_rank
    if not layout.interleaved:
        return min(steps, later_ranks + 1)
    per_round = steps // (steps // layout.pp)
    warm_up = (layout.virtual_stages - 1) * per_round + 2 * later_ranks
    return min(steps * layout.virtual_stages, warm_up + 1)


def _flash(widths: Widths, execution: Execution) -> bool:
    return not widths.own_attention and flash_attention_takes(execution.dtype, widths.head_dim)
