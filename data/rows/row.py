"""Defines `Row`, one sample of `seq_len` input and target pairs, and reads one from a corpus."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..tokens.corpus import Corpus, Ints, Role, Windows
from .extras import NO_EXTRAS, ExtraPiece, Extras

NO_TARGET = -100
NO_DOCUMENT = -1


class Row(NamedTuple):
    """One sample, as arrays of `[seq_len]`. Padding has input 0, `NO_TARGET` and `NO_DOCUMENT`."""

    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]
    positions: NDArray[np.int64]  # 0 starts a new sequence, which attends to nothing before it
    document_ids: NDArray[np.int64]  # the index of each pair's document in its corpus
    is_text: NDArray[np.bool_]  # true for targets that are text, not an EOS or end of turn
    extras: Extras = NO_EXTRAS  # its images


def read_row(corpus: Corpus, windows: Windows, seq_len: int) -> Row:
    """Reads windows of documents into one row, and pads the row to `seq_len`."""
    counts, tokens, roles = windows.counts, corpus.tokens(windows), corpus.roles(windows)
    owners = np.repeat(np.arange(len(counts)), counts)
    positions = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    places = np.arange(len(owners)) + owners  # Each window has one more token than pairs.
    ids, inputs, roles = windows.documents[owners], tokens[places], roles[places + 1]
    targets = np.where(roles == Role.CONTEXT, NO_TARGET, tokens[places + 1])
    padding = seq_len - len(ids)
    return Row(
        inputs=np.concatenate([inputs, np.zeros(padding, np.int64)]),
        targets=np.concatenate([targets, np.full(padding, NO_TARGET)]),
        positions=np.concatenate([positions, np.arange(padding)]),
        document_ids=np.concatenate([ids, np.full(padding, NO_DOCUMENT)]),
        is_text=np.concatenate([roles == Role.TEXT, np.zeros(padding, np.bool_)]),
        extras=Extras(tuple(_images(corpus, windows, inputs))),
    )


def _images(corpus: Corpus, windows: Windows, inputs: Ints) -> Iterator[ExtraPiece]:
    """Yields what the processor gives for the images of a row. Their documents are never cut."""
    if corpus.images is None:
        return
    counts = windows.counts
    for k in np.flatnonzero(corpus.image_counts(windows.starts)):
        processed = corpus.images.process(windows.starts[k])
        column = int(counts[:k].sum())
        ids = torch.from_numpy(inputs[column : column + counts[k]])
        for name, marks in processed.per_token.items():
            by_id = marks.new_zeros(corpus.tokenizer.vocab_size)
            by_id[processed.ids] = marks
            yield ExtraPiece(name, "tokens", by_id[ids], column=column)
        for name, value in processed.pixels.items():
            yield ExtraPiece(name, "items", value, column=column)
