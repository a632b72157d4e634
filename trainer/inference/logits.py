"""Computes logits only for the tokens that want them, a chunk of tokens at a time.

Under TP, a chunk's logits are gathered for the whole vocabulary. The softmax is then the same
operation on every layout as it is in lm-evaluation-harness. Summing it in slices would round
differently, by more than 1e-4 over a continuation.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..engine.engine import Engine
from ..engine.loss import VocabularySlice, vocabulary_slice
from ..model.interface import DeferredLogits
from .packing import Indices, Packed


def read_logits(
    engine: Engine, packed: Packed, wanted: Indices, read: Callable[[Tensor, slice], Tensor]
) -> Tensor | None:
    """Runs one forward pass, and gives `read` the logits at the places `wanted`, in chunks.

    `read` gets `[tokens, vocabulary]` in at least fp32, and which slice of `wanted` they are for.
    Its results are concatenated. A rank without the last stage gets None. Every rank must call this
    equally often.
    """
    device, width = engine.mesh.device, packed.batch.width
    places = device.upload(torch.from_numpy(wanted))
    attention = packed.attention(places, device)

    def select(output: Tensor) -> Tensor:
        return output[places // width, places % width]  # the engine may have widened the rows

    def in_chunks(rows: Tensor, vocabulary: int, to_logits: Callable[[Tensor], Tensor]) -> Tensor:
        size, results = max(1, device.logits_per_chunk // vocabulary), []
        exact = torch.promote_types(rows.dtype, torch.float32)
        for start in range(0, len(rows), size):
            chunk = slice(start, start + size)
            results.append(read(to_logits(rows[chunk])[:, :vocabulary].to(exact), chunk))
        return torch.cat(results)

    def readout(output: Tensor | DeferredLogits) -> Tensor:
        if isinstance(output, DeferredLogits):
            mine = vocabulary_slice(output)
            mine = mine._replace(weight=mine.weight.to(mine.hidden.dtype))
            return in_chunks(select(mine.hidden), len(output.weight), partial(_project, mine))
        logits = output.full_tensor() if isinstance(output, DTensor) else output
        logits = select(logits) if attention is None else logits[0]
        return in_chunks(logits, logits.shape[1], lambda chunk: chunk)

    return engine.infer(packed.batch, attention, readout)


def _project(mine: VocabularySlice, hidden: Tensor) -> Tensor:
    """Under TP, the result may have padding after the vocabulary. All TP ranks must call this."""
    logits = mine.logits(hidden)
    if mine.group is None:
        return logits
    logits = F.pad(logits, (0, mine.widest - logits.shape[1]))
    slices = [torch.empty_like(logits) for _ in range(mine.group.size())]
    dist.all_gather(slices, logits, group=mine.group)
    return torch.cat(slices, dim=1)
