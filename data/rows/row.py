"""One sample: `seq_len` input and target pairs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NO_TARGET = -100
NO_DOCUMENT = -1


class Row(NamedTuple):
    """Every field is `[seq_len]`. Padding has input 0, `NO_TARGET` and `NO_DOCUMENT`."""

    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]
    positions: NDArray[np.int64]  # attention never reaches back past a position 0
    document_ids: NDArray[np.int64]  # the index of each pair's document in its corpus
    is_text: NDArray[np.bool_]  # targets that spell text, as opposed to closing it


def filler_row(seq_len: int) -> Row:
    return Row(
        inputs=np.zeros(seq_len, np.int64),
        targets=np.full(seq_len, NO_TARGET, np.int64),
        positions=np.arange(seq_len, dtype=np.int64),
        document_ids=np.full(seq_len, NO_DOCUMENT, np.int64),
        is_text=np.zeros(seq_len, np.bool_),
    )
