"""Gives added tokens their rows in the embedding and the head, and trains those rows.

Where the embedding or the head is frozen, it gets one small parameter that is trained: a row of
changes for each added token, which starts at zero. An export adds the changes to their rows.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from ...parallel.sharding import local_shard
from ..interface import split_output
from ..names import defers_logits, embedding_and_head, head_of

DELTAS, IDS = "token_deltas", "token_ids"


def with_new_rows(weight: Tensor, new: range) -> Tensor:
    """Returns `weight` with the rows `new`, each the mean of the rows before them.

    A new token is then no likelier than an average one, so the model's predictions hardly move.
    Rows that a padded vocabulary has to spare are set too, because they were never trained.
    """
    if not new:
        return weight
    known = weight[: new.start]
    mean = known.mean(0, dtype=torch.promote_types(weight.dtype, torch.float32))
    return torch.cat([known, mean.expand(len(new), *mean.shape), weight[new.stop :]])


def add_token_deltas(model: nn.Module, ids: Sequence[int]) -> None:
    """Makes the rows `ids` trainable wherever they are frozen. The values are left to be set."""
    embedding, head = embedding_and_head(model)
    deltas: dict[int, nn.Parameter] = {}  # by weight, so that tied rows stay tied
    for layer in (embedding, head):
        if (weight := layer.get_parameter("weight")).requires_grad:
            continue
        new = nn.Parameter(weight.new_empty(len(ids), weight.shape[1]))
        layer.register_parameter(DELTAS, deltas.setdefault(id(weight), new))
        layer.register_buffer(IDS, weight.new_empty(len(ids), dtype=torch.int64), persistent=False)
        if layer is embedding:
            layer.register_forward_hook(_add_to_embeddings)
        elif defers_logits(model):  # it returns the head's weight, and never runs the head
            model.register_forward_hook(_add_to_projection)
        else:
            layer.register_forward_hook(_add_to_logits)


def tensor_parallel_placements(layer: nn.Module) -> Iterator[tuple[str, Placement]]:
    if hasattr(layer, DELTAS):
        yield DELTAS, Replicate()


def _add_to_embeddings(embedding: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    tokens, ids = local_shard(inputs[0]).contiguous(), local_shard(embedding.token_ids)
    slots = torch.searchsorted(ids, tokens).clamp(max=len(ids) - 1)
    rows = F.embedding(slots, local_shard(embedding.token_deltas))
    # Some families, such as Gemma, scale what they look up.
    scale = local_shard(getattr(embedding, "embed_scale", 1))  # type: ignore[arg-type]
    change = rows * (ids[slots] == tokens)[..., None] * scale
    if isinstance(output, DTensor):
        change = DTensor.from_local(change, output.device_mesh, [Replicate()])
    total: Tensor = output + change
    return total


def _add_to_logits(head: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    return logits.index_add(-1, head.token_ids, F.linear(inputs[0], head.token_deltas))


def _add_to_projection(model: nn.Module, inputs: Any, result: Any) -> Any:
    output, aux = split_output(result)
    if isinstance(output, Tensor):  # an earlier pipeline stage
        return result
    head = head_of(model)
    weight, deltas, ids = output.weight, head.token_deltas, head.token_ids
    if not isinstance(weight, DTensor):
        return output._replace(weight=weight.index_add(0, ids, deltas.to(weight.dtype))), aux
    mesh, rows = weight.device_mesh, weight.to_local()
    index = local_shard(ids) - math.ceil(len(weight) / mesh.size()) * mesh.get_local_rank()
    mine = (index >= 0) & (index < len(rows))
    change = deltas.to_local(grad_placements=[Partial()]) * mine[:, None]
    rows = rows.index_add(0, index * mine, change.to(rows.dtype))
    whole = DTensor.from_local(
        rows, mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )
    return output._replace(weight=whole), aux
