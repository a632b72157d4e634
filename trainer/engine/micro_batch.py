"""A micro-batch: the rows of one forward pass, and the losses that are computed for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...data.rows.batch import Batch
from ..devices import Device
from ..model.interface import DeferredLogits
from ..model.kv_cache import CachedAttention
from ..parallel.context import RowSplit
from .loss import tokens_to_score

Readout = Callable[[Tensor | DeferredLogits], Tensor]


@dataclass
class MicroBatch:
    """One micro-batch on the device, with the losses that this rank's stages add to it.

    Under CP, `batch` has only this rank's tokens. The offsets and `nats` are of the whole rows.
    """

    batch: Batch
    offsets: Tensor  # where each document starts in the flattened rows, and where the last ends
    host_offsets: Tensor  # a host copy of `offsets`, which is read without waiting for the device
    targets_per_row: list[int]  # of the original rows, before unpacking and without filler
    scored: Tensor | None = None  # the places that need logits, from `tokens_to_score`; None is all
    repack: Tensor | None = None  # from `Batch.unpacked`: where each original target was moved to
    nats: Tensor | None = None  # [rows, width]: each target's loss, set only on the last stage
    aux: dict[str, Tensor] = field(default_factory=dict)  # auxiliary losses, summed over targets
    counts: dict[str, Tensor] = field(default_factory=dict)  # of this rank's tokens, for the log
    cached: CachedAttention | None = None  # for inference: takes the place of the model's attention
    readout: Readout | None = None  # for inference: takes the place of the loss
    row_split: RowSplit | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)  # further tensors that the model takes
    step_has_extras: bool = False  # in training: whether any rank's batch has some in this step

    @classmethod
    def of(
        cls,
        batch: Batch,
        counts: list[int],
        device: Device,
        repack: Tensor | None,
        row_split: RowSplit | None = None,
    ) -> "MicroBatch":
        offsets = batch.offsets()
        if row_split:
            batch = batch.map(row_split.take)
        return cls(
            batch.map(device.upload),
            device.upload(offsets),
            offsets,
            counts,
            device.upload(tokens_to_score(batch.targets)),
            None if repack is None else device.upload(repack),
            row_split=row_split,
        )

    def add_aux(self, name: str, total: Tensor) -> None:
        self.aux[name] = self.aux.get(name, 0) + total

    def argument(self, name: str) -> object:
        """Returns one of the arguments that a model's `forward` may ask for."""
        return getattr(self.batch if name in vars(self.batch) else self, name)

    @property
    def window_lengths(self) -> Tensor:
        """The length of the sequence that each position is in, as `[rows, width]`."""
        lengths, tokens = self.offsets.diff(), int(self.host_offsets[-1])
        whole = lengths.repeat_interleave(lengths, output_size=tokens).view(len(self.batch), -1)
        return self.row_split.take(whole) if self.row_split else whole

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
