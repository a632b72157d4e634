"""A micro-batch: the rows of one forward pass, and the losses that are computed for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...data.rows.batch import Batch
from ..devices import Device
from ..model.interface import DeferredLogits
from ..model.kv_cache import CachedAttention

Readout = Callable[[Tensor | DeferredLogits], Tensor]


@dataclass
class MicroBatch:
    """One micro-batch on the device, with the losses that this rank's stages add to it."""

    batch: Batch
    offsets: Tensor  # where each document starts in the flattened rows, and where the last ends
    host_offsets: Tensor  # a host copy of `offsets`, which is read without waiting for the device
    targets_per_row: list[int]  # of the original rows, before unpacking and without filler
    repack: Tensor | None = None  # from `Batch.unpacked`: where each original target was moved to
    nats: Tensor | None = None  # [rows, width]: each target's loss, set only on the last stage
    aux: dict[str, Tensor] = field(default_factory=dict)  # auxiliary losses, summed over targets
    counts: dict[str, Tensor] = field(default_factory=dict)  # of this rank's tokens, for the log
    cached: CachedAttention | None = None  # for inference: takes the place of the model's attention
    readout: Readout | None = None  # for inference: takes the place of the loss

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

    def argument(self, name: str) -> Tensor:
        """Returns one of the tensors that a model's `forward` may ask for."""
        tensor: Tensor = getattr(self.batch if name in vars(self.batch) else self, name)
        return tensor

    @property
    def window_lengths(self) -> Tensor:
        """The length of the sequence that each position is in, as `[rows, width]`."""
        lengths, inputs = self.offsets.diff(), self.batch.inputs
        return lengths.repeat_interleave(lengths, output_size=inputs.numel()).view_as(inputs)

    @property
    def rows(self) -> int:
        return len(self.targets_per_row)

    @property
    def targets(self) -> int:
        return sum(self.targets_per_row)


def row_totals(micro_batches: Sequence[MicroBatch]) -> tuple[Tensor, list[int]]:
    """Returns each row's summed nats, in float64 on the device, and each row's count of targets.

    Only a rank that holds the last stage may call this, because only that stage computes the loss.
    """
    sums = [m.nats.sum(1, dtype=torch.float64) for m in micro_batches if m.nats is not None]
    return torch.cat(sums), [count for m in micro_batches for count in m.targets_per_row]
