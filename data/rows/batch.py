"""Defines `Batch`, the stacked rows that the engine runs, and converts a user's batches to it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import DataError
from .extras import NO_EXTRAS, Extras
from .row import NO_DOCUMENT, NO_TARGET, Row
from .user_extras import extras_of

_SHIFTED = {"inputs", "targets", "positions", "document_ids"}
_UNSHIFTED = {"input_ids", "labels", "attention_mask", "position_ids"}  # Hugging Face's form
KEYS = {*_SHIFTED, *_UNSHIFTED, "loss_mask"}  # ignoring any of these would change the loss
_MASKS = {"completion_mask", "assistant_masks"}  # TRL's and transformers': 0 is not a target


@dataclass(frozen=True)
class Batch:
    """Rows of model input, as four int64 tensors of shape `[rows, width]`.

    There is no separate loss mask. Filler rows, padding and masked tokens all have the target -100.
    """

    inputs: Tensor
    targets: Tensor  # the token that follows each input, or -100
    positions: Tensor  # 0 starts a new sequence, which attends to nothing before it
    document_ids: Tensor  # -1 in padding
    extras: Extras = NO_EXTRAS  # further tensors, such as images; read them with `further`

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice) -> "Batch":
        inputs, targets, positions, document_ids = (tensor[rows] for tensor in self.tensors)
        extras = self.extras and self.extras.of_rows(range(len(self))[rows])
        return Batch(inputs, targets, positions, document_ids, extras)

    @property
    def width(self) -> int:
        return self.inputs.shape[1]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.inputs, self.targets, self.positions, self.document_ids

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Applies `function` to the four tensors. The extras stay as they are, on the host."""
        inputs, targets, positions, document_ids = map(function, self.tensors)
        return Batch(inputs, targets, positions, document_ids, self.extras)

    def extra_names(self) -> set[str]:
        return self.extras.names()

    def further(self, names: Collection[str] | None = None) -> dict[str, Tensor]:
        """Returns the extras, or those among `names`, on the host and as a model takes them.

        One with an entry for each token or row is shaped like the batch, with 0 in the padding.
        Images are joined in the order of their tokens.
        """
        names = self.extra_names() if names is None else names
        return self.extras.joined(names, len(self), self.width)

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
            self.extras,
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
        batch.inputs[past_end >= 0] = 0  # a copy of an image's token would ask for its pixels
        batch.targets[past_end >= 0] = NO_TARGET
        batch.document_ids[past_end >= 0] = NO_DOCUMENT
        batch.positions.copy_(torch.where(past_end >= 0, past_end, batch.positions))
        column = torch.arange(len(present)) - offsets[document]
        index = torch.searchsorted(kept, document) * len(columns) + column
        places = torch.stack([starts // self.width, starts % self.width, lengths], 1)
        batch = replace(batch, extras=self.extras.unpacked(places.tolist()))
        return batch, torch.where(present, index, -1).view_as(self.targets)

    @staticmethod
    def empty(width: int) -> "Batch":
        inputs, targets, positions, document_ids = torch.zeros(4, 0, width, dtype=torch.int64)
        return Batch(inputs, targets, positions, document_ids)

    @staticmethod
    def stack(rows: Sequence[Row], width: int) -> "Batch":
        if not rows:
            return Batch.empty(width)
        columns = list(zip(*rows, strict=True))[:4]
        inputs, targets, positions, document_ids = (torch.from_numpy(np.stack(c)) for c in columns)
        extras = Extras.concatenate((row.extras, 1) for row in rows)
        return Batch(inputs, targets, positions, document_ids, extras)

    @staticmethod
    def concatenate(batches: Sequence["Batch"]) -> "Batch":
        width = max(batch.width for batch in batches)
        parts = (batch.padded(len(batch), width).tensors for batch in batches)
        inputs, targets, positions, document_ids = map(torch.cat, zip(*parts, strict=True))
        extras = Extras.concatenate((batch.extras, len(batch)) for batch in batches)
        return Batch(inputs, targets, positions, document_ids, extras)

    @staticmethod
    def of(value: Any, image_token_id: int | None = None) -> "Batch":
        """Makes a `Batch` from what a user's loader yielded, in any form that docs/api.md lists.

        The model's `image_token_id` helps to tell which row each image belongs to.
        """
        if isinstance(value, Batch):
            value = vars(value)
        elif isinstance(value, list | tuple) and len(value) in (1, 2):
            keys = ("inputs", "targets") if len(value) == 2 else ("input_ids",)
            value = dict(zip(keys, value, strict=True))
        elif isinstance(value, Tensor | np.ndarray):
            value = {"input_ids": value}
        known = value.keys() & KEYS if isinstance(value, Mapping) else set()
        shift = "input_ids" in known and known <= _UNSHIFTED
        if not shift and not {"inputs", "targets"} <= known <= _SHIFTED:
            found = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise DataError(
                "a batch has input_ids (with any of labels, attention_mask and position_ids), or "
                f"inputs and targets (with any of positions and document_ids); got {found}"
            )
        masks = {key for key in value.keys() & _MASKS if value[key] is not None}
        tensors = {key: _ids(value[key]) for key in known}
        tensors |= {key: _ids(value[key], is_mask=True) for key in masks}
        inputs = tensors["input_ids" if shift else "inputs"]
        for key in known & {"positions", "position_ids"}:
            if len(tensors[key]) == 1:  # a single row of positions applies to every row
                tensors[key] = tensors[key].repeat(len(inputs), 1)
        if len(shapes := {tuple(tensor.shape) for tensor in tensors.values()}) > 1:
            raise DataError(f"a batch's tensors must have one shape; got {sorted(shapes)}")
        counting = torch.arange(inputs.shape[1]).repeat(len(inputs), 1)
        positions = tensors.get("positions", tensors.get("position_ids", counting))
        documents = tensors.get("document_ids", (positions == 0).cumsum(1) - 1)
        targets = _labels(tensors) if shift else tensors["targets"]
        for key in masks:
            targets = targets.masked_fill(tensors[key] == 0, NO_TARGET)
        if not isinstance(extras := value.get("extras"), Extras):
            others = {k: v for k, v in value.items() if isinstance(k, str) and k not in tensors}
            extras = extras_of(others, inputs, inputs.shape[1] - shift, image_token_id)
        if not shift:
            return Batch(inputs, targets, positions, documents, extras)
        if "attention_mask" in tensors:
            documents = documents.masked_fill(tensors["attention_mask"] == 0, NO_DOCUMENT)
        targets = targets.masked_fill(positions == 0, NO_TARGET)  # no pair spans documents
        return Batch(inputs[:, :-1], targets[:, 1:], positions[:, :-1], documents[:, :-1], extras)


@dataclass(frozen=True)
class LocalBatch:
    """One replica's part of a global batch."""

    batch: Batch
    sizes: list[int]  # how many rows of this global batch each replica has


def _ids(value: Any, *, is_mask: bool = False) -> Tensor:
    expected = "a batch holds integers as [rows, tokens]"
    try:
        tensor = torch.as_tensor(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"{expected}: {error}") from error
    if is_mask:
        tensor = tensor != 0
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
