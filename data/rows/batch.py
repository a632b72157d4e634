"""Defines `Batch`, the stacked rows that the engine runs, and converts a user's batches to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import DataError
from .row import NO_DOCUMENT, NO_TARGET, Row

_SHIFTED = {"inputs", "targets", "positions", "document_ids"}
_UNSHIFTED = {"input_ids", "labels", "attention_mask", "position_ids"}  # Hugging Face's form
_KEYS = {*_SHIFTED, *_UNSHIFTED, "loss_mask"}  # ignoring any of these would change the loss


@dataclass(frozen=True)
class Batch:
    """Rows of model input, as four int64 tensors of shape `[rows, width]`.

    There is no separate loss mask. Filler rows, padding and masked tokens all have the target -100.
    """

    inputs: Tensor
    targets: Tensor  # the token that follows each input, or -100
    positions: Tensor  # 0 starts a new sequence, which attends to nothing before it
    document_ids: Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice) -> "Batch":
        return self.map(lambda tensor: tensor[rows])

    @property
    def width(self) -> int:
        return self.inputs.shape[1]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.inputs, self.targets, self.positions, self.document_ids

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(*map(function, self.tensors))

    def targets_per_row(self) -> Tensor:
        return (self.targets != NO_TARGET).sum(1)

    def offsets(self) -> Tensor:
        """Returns where each document starts in the flattened rows, then where the last ends."""
        starts = self.positions == 0
        starts[:, 0] = True
        return F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()

    def padded(self, rows: int, width: int) -> "Batch":
        """Pads the batch to `[rows, width]`. Padding has no targets and is its own document."""
        if self.inputs.shape == (rows, width):
            return self
        margin = (0, width - self.width, 0, rows - len(self))
        positions = torch.arange(width).repeat(rows, 1)
        positions[: len(self)] -= self.width
        positions[: len(self), : self.width] = self.positions
        return Batch(
            F.pad(self.inputs, margin),
            F.pad(self.targets, margin, value=NO_TARGET),
            positions,
            F.pad(self.document_ids, margin, value=NO_DOCUMENT),
        )

    def unpacked(self) -> tuple["Batch", Tensor] | None:
        """Gives each document its own row, for a model that cannot keep packed documents apart.

        Returns the new batch, and a tensor shaped like `targets` that holds each target's index in
        the flattened new batch (-1 where there is no target). Returns None if no row needs
        unpacking.
        """
        offsets, present = self.offsets().long(), (self.targets != NO_TARGET).flatten()
        document = torch.repeat_interleave(offsets.diff())
        kept = document[present].unique()
        starts, lengths = offsets[kept], offsets.diff()[kept]
        if not (starts % self.width).any():
            return None
        columns = torch.arange(int(lengths.max()))
        source = (starts[:, None] + columns).clamp(max=len(present) - 1)
        batch = self.map(lambda tensor: tensor.flatten()[source])
        past_end = columns - lengths[:, None]  # what follows a document is padding
        batch.targets[past_end >= 0] = NO_TARGET
        batch.positions.copy_(torch.where(past_end >= 0, past_end, batch.positions))
        column = torch.arange(len(present)) - offsets[document]
        index = torch.searchsorted(kept, document) * len(columns) + column
        return batch, torch.where(present, index, -1).view_as(self.targets)

    @staticmethod
    def empty(width: int) -> "Batch":
        return Batch(*torch.zeros(4, 0, width, dtype=torch.int64))

    @staticmethod
    def stack(rows: Sequence[Row], width: int) -> "Batch":
        if not rows:
            return Batch.empty(width)
        columns = list(zip(*rows, strict=True))[:4]
        return Batch(*(torch.from_numpy(np.stack(column)) for column in columns))

    @staticmethod
    def concatenate(batches: Sequence["Batch"]) -> "Batch":
        width = max(batch.width for batch in batches)
        parts = (batch.padded(len(batch), width).tensors for batch in batches)
        return Batch(*map(torch.cat, zip(*parts, strict=True)))

    @staticmethod
    def of(value: Any) -> "Batch":
        """Makes a `Batch` from what a user's loader yielded, in any form that docs/api.md lists."""
        if isinstance(value, Batch):
            value = vars(value)
        elif isinstance(value, list | tuple) and len(value) in (1, 2):
            keys = ("inputs", "targets") if len(value) == 2 else ("input_ids",)
            value = dict(zip(keys, value, strict=True))
        elif isinstance(value, Tensor | np.ndarray):
            value = {"input_ids": value}
        known = value.keys() & _KEYS if isinstance(value, Mapping) else set()
        shift = "input_ids" in known and known <= _UNSHIFTED
        if not shift and not {"inputs", "targets"} <= known <= _SHIFTED:
            found = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise DataError(
                "a batch has input_ids (with any of labels, attention_mask and position_ids), or "
                f"inputs and targets (with any of positions and document_ids); got {found}"
            )
        tensors = {key: _ids(value[key]) for key in known}
        inputs = tensors["input_ids" if shift else "inputs"]
        for key in known & {"positions", "position_ids"}:
            if len(tensors[key]) == 1:  # a single row of positions applies to every row
                tensors[key] = tensors[key].repeat(len(inputs), 1)
        if len(shapes := {tuple(tensor.shape) for tensor in tensors.values()}) > 1:
            raise DataError(f"a batch's tensors must have one shape; got {sorted(shapes)}")
        counting = torch.arange(inputs.shape[1]).repeat(len(inputs), 1)
        positions = tensors.get("positions", tensors.get("position_ids", counting))
        documents = tensors.get("document_ids", (positions == 0).cumsum(1) - 1)
        if not shift:
            return Batch(inputs, tensors["targets"], positions, documents)
        targets = _labels(tensors).masked_fill(positions == 0, NO_TARGET)  # no pair spans documents
        return Batch(inputs[:, :-1], targets[:, 1:], positions[:, :-1], documents[:, :-1])


@dataclass(frozen=True)
class LocalBatch:
    """One replica's part of a global batch."""

    batch: Batch
    sizes: list[int]  # how many rows of this global batch each replica has


def _ids(value: Any) -> Tensor:
    expected = "a batch holds integers as [rows, tokens]"
    try:
        tensor = torch.as_tensor(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"{expected}: {error}") from error
    if tensor.ndim != 2 or tensor.is_floating_point():
        raise DataError(f"{expected}; got {tensor.dtype} as {list(tensor.shape)}")
    return tensor.to("cpu", torch.int64)


def _labels(tensors: Mapping[str, Tensor]) -> Tensor:
    labels = tensors.get("labels", tensors["input_ids"])
    if "attention_mask" not in tensors:
        return labels
    real = tensors["attention_mask"].bool()
    if (real[:, 1:] & ~real[:, :-1]).any():
        raise DataError("a batch must be padded on the right; set padding_side='right'")
    return labels.masked_fill(~real, NO_TARGET)
