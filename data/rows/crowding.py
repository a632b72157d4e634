"""Which rows make the heaviest batch, for trying a micro-batch size before the run.

Rows all have `seq_len` tokens, but do not all cost the same. FlashAttention's backward pass takes
memory for each document. And a model that cannot keep documents apart gets one to a row, padded to
the longest, so its batch is as large as the count of documents times that length.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ..tokens.corpus import Ints
from .batch import Batch


class RowShapes(NamedTuple):
    """One entry for each row. A document that is cut counts as one in each of its rows."""

    documents: Ints
    longest: Ints

    @classmethod
    def of(cls, lengths: Ints, bounds: Ints) -> "RowShapes":
        """Row i holds the documents of `lengths[bounds[i] : bounds[i + 1]]`."""
        return cls(np.diff(bounds), np.maximum.reduceat(lengths[: bounds[-1]], bounds[:-1]))

    @classmethod
    def joined(cls, parts: Iterable["RowShapes"]) -> "RowShapes":
        nothing = cls(*np.empty((2, 0), np.int64))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))


def heaviest_batch(shapes: RowShapes, rows: int, seq_len: int, *, unpacked: bool) -> Batch:
    """Made-up tokens in the shapes of the heaviest `rows` rows, or in rows of one document.

    `unpacked` says that the model is given one document to a row.
    """
    chosen = np.argsort(-shapes.documents, kind="stable")[:rows]
    if unpacked and len(chosen):
        # Any row may set the padded length, in the company of the most crowded of the others.
        crowd = shapes.documents[chosen]
        together = crowd[:-1].sum() + np.minimum(shapes.documents, crowd[-1])
        widest = int(np.argmax(together * shapes.longest))
        if widest not in chosen:
            chosen[-1] = widest
    kept = [(int(shapes.documents[row]), int(shapes.longest[row])) for row in chosen]
    kept += [(1, seq_len)] * (rows - len(kept))
    if unpacked and sum(n for n, _ in kept) * max(size for _, size in kept) < rows * seq_len:
        kept = [(1, seq_len)] * rows  # rows of one document each are run at their full width
    return Batch.concatenate([_row(*shape, seq_len) for shape in kept])


def _row(documents: int, longest: int, seq_len: int) -> Batch:
    others = min(longest, (seq_len - longest) // max(1, documents - 1))
    lengths = torch.tensor([longest] + [others] * (documents - 1))
    ids = torch.repeat_interleave(lengths)[None]
    positions = torch.arange(ids.shape[1]) - (lengths.cumsum(0) - lengths)[ids]
    return Batch(torch.zeros_like(ids), torch.zeros_like(ids), positions, ids).padded(1, seq_len)
