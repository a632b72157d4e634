"""One rank's piece of a model, with the loss attached: the unit that FSDP and PP work on."""

import inspect
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...data.rows.batch import Batch
from ...data.rows.row import NO_TARGET
from ..devices import Device
from ..errors import RunError
from .loss import Kernels, Projection, cross_entropy


@dataclass
class MicroBatch:
    """One micro-batch on the device, and what this rank's stages made of it."""

    batch: Batch
    offsets: Tensor
    host_offsets: Tensor  # the same on the host, where reading them waits for nothing
    targets_per_row: list[int]  # of the rows as given: not unpacked, and without filler
    repack: Tensor | None = None  # from `Batch.unpacked`
    nats: Tensor | None = None  # [rows, width], on the last stage
    aux: dict[str, Tensor] = field(default_factory=dict)  # each summed over the targets

    @classmethod
    def of(
        cls, batch: Batch, counts: list[int], device: Device, repack: Tensor | None
    ) -> "MicroBatch":
        offsets = batch.offsets()
        return cls(
            batch.map(device.upload),
            device.upload(offsets),
            offsets,
            counts,
            None if repack is None else device.upload(repack),
        )

    @property
    def rows(self) -> int:
        return len(self.targets_per_row)

    @property
    def targets(self) -> int:
        return sum(self.targets_per_row)


def row_totals(micro_batches: Sequence[MicroBatch]) -> tuple[Tensor, list[int]]:
    """On the last stage: each row's nats, in float64 and still on the device, and its targets."""
    sums = [m.nats.sum(1, dtype=torch.float64) for m in micro_batches if m.nats is not None]
    return torch.cat(sums), [count for m in micro_batches for count in m.targets_per_row]


def batch_arguments(model: nn.Module) -> set[str]:
    """What `forward` asks for by name. A model that asks for any keeps documents apart."""
    asked = inspect.signature(model.forward).parameters.keys()
    return asked & {"positions", "document_ids", "offsets", "host_offsets"}


class Stage(nn.Module):
    """Each call takes the next `MicroBatch` from `queue`: schedules pass on only activations."""

    def __init__(self, model: nn.Module, last: bool, dtype: torch.dtype, kernels: Kernels) -> None:
        super().__init__()
        self.model, self.last, self.dtype, self.kernels = model, last, dtype, kernels
        self.queue: deque[MicroBatch] = deque()
        self.arguments = batch_arguments(model)

    def run(self, micro_batch: MicroBatch, activations: Tensor | None = None) -> Tensor:
        self.queue.append(micro_batch)
        output: Tensor = self(micro_batch.batch.inputs if activations is None else activations)
        return output

    def forward(self, x: Tensor) -> Tensor:
        """The activations for the next stage, or on the last stage the summed loss."""
        micro_batch = self.queue.popleft()
        batch = micro_batch.batch
        offsets = {"offsets": micro_batch.offsets, "host_offsets": micro_batch.host_offsets}
        available = vars(batch) | offsets
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            result = self.model(x, **{name: available[name] for name in self.arguments})
        output, aux = _unpack(result)
        if self.last:
            output, nats = cross_entropy(output, batch.targets, self.kernels)
            if micro_batch.repack is not None:
                nats = torch.where(micro_batch.repack >= 0, nats.flatten()[micro_batch.repack], 0)
            micro_batch.nats = nats[: micro_batch.rows]
        else:
            assert isinstance(output, Tensor)
            output = output.to(self.dtype).contiguous()
        for name, value in aux.items():
            if value.ndim == 0:
                total = value.double() * micro_batch.targets
            else:
                total = torch.where(batch.targets != NO_TARGET, value, 0).sum(dtype=torch.float64)
            micro_batch.aux[name] = micro_batch.aux.get(name, 0) + total.detach()
            output = _AlsoMinimise.apply(output, total)  # type: ignore[no-untyped-call]
        assert isinstance(output, Tensor)
        return output


def _unpack(result: Any) -> tuple[Tensor | Projection, Mapping[str, Tensor]]:
    if isinstance(result, Tensor | Projection):
        return result, {}
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        return result[0], result[1]
    raise RunError(
        "a model must return logits, or (logits, {name: auxiliary loss}); "
        f"got {type(result).__name__}"
    )


class _AlsoMinimise(torch.autograd.Function):
    """Trains on a loss from any stage, without sending it down the pipeline.

    The objective is a plain sum until the update divides it, so each term's gradient is 1.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float64)
