"""A micro-batch: the rows of one forward pass, and the losses that the pass finds for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...data.rows.batch import Batch
from ..devices import Device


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
