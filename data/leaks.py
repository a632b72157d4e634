"""Finds validation documents that also occur in the training data."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from .rows.shuffle import scramble
from .tokens.corpus import Corpus, Ints

_PROBES = 8


def find_leaks(train: Sequence[Corpus], sets: Mapping[str, Corpus]) -> dict[str, Ints]:
    """Returns, for each set, the indices of documents whose tokens equal a training document's.

    Documents are first compared by a cheap sketch of their length and a few of their tokens. That
    rules out almost all of them, so only the few that remain are read in full and hashed.
    """
    if not sets:
        return {}
    sketches = {name: _sketch(corpus, np.arange(len(corpus))) for name, corpus in sets.items()}
    wanted = np.concatenate(list(sketches.values()))
    lengths = np.unique(np.concatenate([corpus.pairs for corpus in sets.values()]))

    digests: set[bytes] = set()
    matched: set[int] = set()
    for corpus in train:
        candidates = np.flatnonzero(np.isin(corpus.pairs, lengths))
        sketch = _sketch(corpus, candidates)
        alike = np.isin(sketch, wanted)
        matched.update(sketch[alike].tolist())
        digests.update(_digest(corpus, i) for i in candidates[alike].tolist())

    return {
        name: np.array(
            [
                i
                for i, sketch in enumerate(sketches[name].tolist())
                if sketch in matched and _digest(corpus, i) in digests
            ],
            np.int64,
        )
        for name, corpus in sets.items()
    }


def _sketch(corpus: Corpus, documents: Ints) -> NDArray[np.uint64]:
    """Hashes each document's length and `_PROBES` evenly spaced tokens into one integer."""
    pairs = corpus.pairs[documents]
    sketch = pairs.astype(np.uint64)
    for probe in range(1, _PROBES + 1):
        tokens = corpus.read(documents, pairs * probe // (_PROBES + 1))
        sketch = scramble(sketch) + tokens.astype(np.uint64)
    return sketch


def _digest(corpus: Corpus, i: int) -> bytes:
    return hashlib.sha256(corpus.document(i).data).digest()
