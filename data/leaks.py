"""Finds documents with equal tokens, such as validation documents that are also trained on."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from .rows.shuffle import scramble
from .tokens.corpus import Corpus, Ints

Hashes = NDArray[np.uint64]

_PROBES = 8
_CHUNK = 1 << 18  # documents at a time, which bounds the memory that a large corpus needs


def find_leaks(train: Sequence[Corpus], sets: Mapping[str, Corpus]) -> dict[str, Ints]:
    """Returns, for each set, the indices of documents whose tokens equal a training document's."""
    if not sets:
        return {}
    wanted = _Sketches(list(sets.values()))
    found: set[bytes] = set()
    sketches = [np.empty(0, np.uint64)]
    for corpus in train:
        alike, sketch = wanted.alike(corpus, np.arange(len(corpus)))
        found.update(_digest(corpus, i) for i in alike.tolist())
        sketches.append(sketch)
    matched = _HashSet(np.concatenate(sketches))
    return {
        name: _with_digest(corpus, np.flatnonzero(matched.holds(sketch)), found)
        for (name, corpus), sketch in zip(sets.items(), wanted.of_corpora, strict=True)
    }


def find_copies(corpus: Corpus, documents: Ints, originals: Sequence[Corpus]) -> Ints:
    """Returns those of a corpus's `documents` whose tokens equal a document's in `originals`."""
    wanted = _Sketches(originals)
    alike, sketch = wanted.alike(corpus, documents)
    matched = _HashSet(sketch)
    digests = {
        _digest(original, i)
        for original, sketches in zip(originals, wanted.of_corpora, strict=True)
        for i in np.flatnonzero(matched.holds(sketches)).tolist()
    }
    return _with_digest(corpus, alike, digests)


def is_among(hashes: Hashes, wanted: Hashes) -> NDArray[np.bool_]:
    """Does the work of `np.isin` for hashes, without sorting the first array."""
    return _HashSet(wanted).holds(hashes)


class _HashSet:
    """A set of well-mixed hashes. A table of their low bits rules out most others in one read."""

    def __init__(self, hashes: Hashes) -> None:
        self._sorted = np.sort(hashes)
        self._table = np.zeros(1 << (16 * len(hashes)).bit_length(), bool)
        self._table[self._slots(hashes)] = True

    def holds(self, hashes: Hashes) -> NDArray[np.bool_]:
        found: NDArray[np.bool_] = self._table[self._slots(hashes)]
        maybe = hashes[found]
        places = np.minimum(self._sorted.searchsorted(maybe), len(self._sorted) - 1)
        found[found.copy()] = self._sorted[places] == maybe
        return found

    def _slots(self, hashes: Hashes) -> Ints:
        return (hashes & np.uint64(len(self._table) - 1)).view(np.int64)


class _Sketches:
    """Cheap hashes of some corpora's documents, from their length and a few evenly spaced tokens.

    Another document is compared one token at a time, and dropped as soon as its hash so far is
    unlike all of these. So most cost a read or two, and only the few that remain are read in full.
    """

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        self.of_corpora = [corpus.pairs.astype(np.uint64) for corpus in corpora]
        self._after_probe = []
        for probe in range(_PROBES):
            self.of_corpora = [
                _extend(sketch, corpus, np.arange(len(corpus)), probe)
                for corpus, sketch in zip(corpora, self.of_corpora, strict=True)
            ]
            self._after_probe.append(_HashSet(np.concatenate(self.of_corpora)))

    def alike(self, corpus: Corpus, documents: Ints) -> tuple[Ints, Hashes]:
        """Returns those of `documents` whose sketch is one of these, and their sketches."""
        found, sketches = [], []
        for chunk in np.array_split(documents, len(documents) // _CHUNK + 1):
            sketch = corpus.pairs[chunk].astype(np.uint64)
            for probe, known in enumerate(self._after_probe):
                sketch = _extend(sketch, corpus, chunk, probe)
                same = known.holds(sketch)
                chunk, sketch = chunk[same], sketch[same]
            found.append(chunk)
            sketches.append(sketch)
        return np.concatenate(found), np.concatenate(sketches)


def _extend(sketch: Hashes, corpus: Corpus, documents: Ints, probe: int) -> Hashes:
    """Mixes one more token of each document into its sketch."""
    # From the end backwards, because many documents open alike, as with a system prompt.
    offsets = corpus.pairs[documents] * (_PROBES - probe) // (_PROBES + 1)
    return scramble(scramble(sketch) + corpus.read(documents, offsets).astype(np.uint64))


def _with_digest(corpus: Corpus, documents: Ints, digests: set[bytes]) -> Ints:
    return np.array([i for i in documents.tolist() if _digest(corpus, i) in digests], np.int64)


def _digest(corpus: Corpus, i: int) -> bytes:
    """One question about two images has the same tokens twice, but is two documents."""
    return hashlib.sha256(corpus.document(i).tobytes() + corpus.image_digests(i)).digest()
