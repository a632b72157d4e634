"""Builds the batch that needs the most memory, to try a micro-batch size before the run.

All rows have `seq_len` tokens, but rows with many documents cost more. FlashAttention's backward
pass takes memory for each document. A model that cannot keep packed documents apart is given one
document to a row, padded to the longest, so its batch has (documents × longest length) tokens.
A vision tower takes memory for each patch, so the row with the most image tokens is tried as well.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ..tokens.corpus import Corpus, Ints, Windows
from .batch import Batch
from .row import Row, read_row


class ImageRow(NamedTuple):
    """The row of a source that has the most image tokens."""

    tokens: int
    read: Callable[[], Row]

    @classmethod
    def among(
        cls, corpus: Corpus, windows: Windows, bounds: Ints, seq_len: int
    ) -> "ImageRow | None":
        """Row i has the windows from `bounds[i]` to `bounds[i + 1]`."""
        if not (corpus.images and corpus.has_images):
            return None
        counts, image_id = np.zeros(len(windows.counts), np.int64), corpus.images.processor.image_id
        for k in np.flatnonzero(corpus.image_counts(windows.starts)).tolist():
            counts[k] = np.count_nonzero(corpus.tokens(windows.take(slice(k, k + 1))) == image_id)
        tokens = np.add.reduceat(counts, bounds[:-1])
        heaviest = windows.take(slice(*bounds[tokens.argmax() :][:2]))
        return cls(int(tokens.max()), partial(read_row, corpus, heaviest, seq_len))


class RowShapes(NamedTuple):
    """For each row, the number of documents in it and the length of the longest.

    A document that is cut across several rows counts as one document in each of them.
    """

    documents: Ints
    longest: Ints
    images: ImageRow | None = None

    @classmethod
    def of(cls, lengths: Ints, bounds: Ints) -> "RowShapes":
        """Computes the shapes when row i's documents have `lengths[bounds[i] : bounds[i + 1]]`."""
        return cls(np.diff(bounds), np.maximum.reduceat(lengths[: bounds[-1]], bounds[:-1]))

    @classmethod
    def joined(cls, parts: Iterable["RowShapes"]) -> "RowShapes":
        nothing = np.empty(0, np.int64)
        documents, longest, images = zip(cls(nothing, nothing), *parts, strict=True)
        heaviest = max(filter(None, images), key=lambda row: row.tokens, default=None)
        return cls(np.concatenate(documents), np.concatenate(longest), heaviest)


def heaviest_images(shapes: RowShapes, rows: int, seq_len: int) -> Batch | None:
    """Returns `rows` copies of the real row with the most image tokens, if any row has images."""
    return Batch.stack([shapes.images.read()] * rows, seq_len) if shapes.images else None


def heaviest_batch(shapes: RowShapes, rows: int, seq_len: int, *, unpacked: bool) -> Batch:
    """Returns a batch of dummy tokens, shaped like the `rows` rows that need the most memory.

    If `shapes` has too few rows, the rest each hold one full-length document. `unpacked` says that
    the model is given one document to a row.
    """
    chosen = np.argsort(-shapes.documents, kind="stable")[:rows]
    if unpacked and len(chosen):
        # The unpacked size is documents × longest, so a less crowded row with a long document may
        # cost more. Find the row that costs most when batched with the most crowded other rows.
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
