"""Finds documents with equal tokens, such as validation documents that are also trained on."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from .rows.shuffle import scramble
from .tokens.corpus import Corpus, Entries, Ints, Windows

Hashes = NDArray[np.uint64]

_PROBES = 8


def find_leaks(train: Sequence[Corpus], sets: Mapping[str, Corpus]) -> dict[str, Ints]:
    """Returns, for each set, the indices of documents whose tokens equal a training document's."""
    if not sets:
        return {}
    known = KnownDocuments(list(sets.values()))
    found = {
        digest
        for corpus in train
        for chunk in corpus.chunks()
        for _, digest in known.copies(corpus, *chunk)
    }
    return dict(zip(sets, known.with_digests(found), strict=True))


class HashSet:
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


class KnownDocuments:
    """Finds copies of some corpora's documents, by sketches of their length and a few tokens.

    Another document is compared one token at a time, and dropped as soon as its hash so far is
    unlike all of these. So most cost a read or two, and only the few that remain are read in full.
    """

    def __init__(self, corpora: Sequence[Corpus]) -> None:
        self._corpora = corpora
        sketches = [corpus.pairs.astype(np.uint64) for corpus in corpora]
        self._after_probe = []
        for probe in range(_PROBES):
            sketches = [
                _extend(sketch, corpus, corpus.index, probe)
                for corpus, sketch in zip(corpora, sketches, strict=True)
            ]
            self._after_probe.append(HashSet(np.concatenate(sketches)))
        self._sketches = np.concatenate(sketches)
        self._first = np.cumsum([0, *map(len, corpora)])  # of each corpus, in `_sketches`
        self._is_read = np.zeros(len(self._sketches), bool)
        self._by_digest: dict[bytes, list[int]] = {}  # those that were read

    def copies(
        self, corpus: Corpus, documents: Ints, entries: Entries
    ) -> Iterator[tuple[int, bytes]]:
        """Yields those of `documents` that equal a known one, each with its digest."""
        sketch = corpus.pairs_of(entries).astype(np.uint64)
        for probe, known in enumerate(self._after_probe):
            sketch = _extend(sketch, corpus, entries, probe)
            same = known.holds(sketch)
            documents, entries, sketch = documents[same], entries[same], sketch[same]
        if len(documents):
            self._read(np.flatnonzero(HashSet(sketch).holds(self._sketches) & ~self._is_read))
        alike = corpus.whole(documents, entries)
        for k, document in enumerate(documents.tolist()):
            if (digest := _digest(corpus, alike.take(slice(k, k + 1)))) in self._by_digest:
                yield document, digest

    def with_digests(self, digests: set[bytes]) -> list[Ints]:
        """Returns, for each known corpus, its documents that have one of these digests."""
        found = np.array(sorted(n for digest in digests for n in self._by_digest[digest]), np.int64)
        parts = np.split(found, found.searchsorted(self._first[1:-1]))
        return [part - first for part, first in zip(parts, self._first, strict=False)]

    def _read(self, numbers: Ints) -> None:
        self._is_read[numbers] = True
        for number in numbers.tolist():
            owner = int(self._first.searchsorted(number, "right")) - 1
            corpus = self._corpora[owner]
            digest = _digest(corpus, corpus.whole([number - self._first[owner]]))
            self._by_digest.setdefault(digest, []).append(number)


def _extend(sketch: Hashes, corpus: Corpus, entries: Entries, probe: int) -> Hashes:
    """Mixes one more token of each document into its sketch."""
    # From the end backwards, because many documents open alike, as with a system prompt.
    offsets = corpus.pairs_of(entries) * (_PROBES - probe) // (_PROBES + 1)
    return scramble(scramble(sketch) + corpus.tokens_at(entries, offsets).astype(np.uint64))


def _digest(corpus: Corpus, whole: Windows) -> bytes:
    """One question about two images has the same tokens twice, but is two documents."""
    images = corpus.images.digests(whole.starts[0]) if corpus.images else b""
    return hashlib.sha256(corpus.tokens(whole).tobytes() + images).digest()
