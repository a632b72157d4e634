"""Computes logits only for the tokens that want them, on a vocabulary that TP may have divided."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import devices
from ..engine.engine import Engine
from ..engine.loss import vocabulary_slice
from ..model.interface import Projection
from .packing import Indices, Packed


@dataclass(frozen=True)
class Logits:
    """Some tokens' logits for this rank's slice of the vocabulary.

    Every TP rank must call each method, and all get the same result.
    """

    values: Tensor  # [tokens, slice], in at least fp32
    first_token: int
    vocabulary: int
    group: dist.ProcessGroup | None

    def most_likely(self) -> Tensor:
        """Returns each row's likeliest token. Of equally likely ones, that is the lowest."""
        highest, index = self.values.max(-1)
        if self.group is None:
            return index
        found = self._of_each_rank(torch.stack([highest.double(), index + self.first_token]))
        return found[:, 1].gather(0, found[:, 0].argmax(0, keepdim=True))[0].long()

    def log_probabilities(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """Returns the log-probability that row `rows[i]` gives to `tokens[i]`, for each i."""
        columns = tokens - self.first_token
        inside = columns.clamp(0, self.values.shape[1] - 1)
        picked = torch.where(inside == columns, self.values[rows, inside], -math.inf)
        found = self._of_each_rank(torch.stack([picked, self.values.logsumexp(-1)[rows]]))
        return found[:, 0].amax(0) - found[:, 1].logsumexp(0)

    def whole(self, rows: Tensor) -> Tensor:
        """Returns a copy of these rows' logits for the whole vocabulary."""
        if self.group is None:
            return self.values[rows]
        missing = math.ceil(self.vocabulary / self.group.size()) - self.values.shape[1]
        slices = self._of_each_rank(F.pad(self.values[rows], (0, missing)))
        return slices.transpose(0, 1).flatten(1)[:, : self.vocabulary]

    def _of_each_rank(self, mine: Tensor) -> Tensor:
        if self.group is None:
            return mine[None]
        everyone = mine.new_empty(self.group.size(), *mine.shape)
        dist.all_gather(list(everyone), mine.contiguous(), group=self.group)
        return everyone


def read_logits(
    engine: Engine, packed: Packed, wanted: Indices, read: Callable[[Logits, slice], Tensor]
) -> Tensor | None:
    """Runs one forward pass, and gives `read` the logits at the places `wanted`, in chunks.

    `read` is also told which slice of `wanted` the chunk is. Its results are concatenated. A rank
    without the last stage gets None. Every rank must call this equally often.
    """
    device, width = engine.mesh.device, packed.batch.width
    places = device.upload(torch.from_numpy(wanted))
    attention = packed.attention(places, device)

    def select(output: Tensor) -> Tensor:
        return output[places // width, places % width]  # the engine may have widened the rows

    def readout(output: Tensor | Projection) -> Tensor:
        if isinstance(output, Projection):
            return _read_projection(output, select, read)
        values = output.full_tensor() if isinstance(output, DTensor) else output
        values = select(values) if attention is None else values[0]
        chunks = _chunks(len(values), values.shape[1], device)
        return torch.cat(
            [read(Logits(_exact(values[c]), 0, values.shape[1], None), c) for c in chunks]
        )

    return engine.infer(packed.batch, attention, readout)


def _read_projection(
    projection: Projection,
    select: Callable[[Tensor], Tensor],
    read: Callable[[Logits, slice], Tensor],
) -> Tensor:
    hidden, weight, first_token, widest, group = vocabulary_slice(projection)
    hidden, matrix, device = select(hidden), weight.to(hidden.dtype).T, devices.of(hidden.device)
    results = []
    for chunk in _chunks(len(hidden), widest, device):
        if len(weight):
            values = _exact(device.matmul(hidden[chunk], matrix))
        else:  # the vocabulary ends before this rank's slice
            values = _exact(torch.full_like(hidden[chunk, :1], -math.inf))
        results.append(read(Logits(values, first_token, len(projection.weight), group), chunk))
    return torch.cat(results)


def _chunks(tokens: int, columns: int, device: devices.Device) -> list[slice]:
    size = max(1, device.logits_per_chunk // columns)
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def _exact(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
