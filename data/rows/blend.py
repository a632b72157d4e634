"""Blends the training sources into one endless sequence of rows.

For given data and settings, row i depends only on the seed and i, not on which rows were read
before. So any rank can build any row, and resuming needs only the count of samples consumed.
"""

import hashlib
import json
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from ..tokens.corpus import Corpus
from .epochs import JoinedRows, PackedRows
from .heaviest_batch import RowShapes
from .interleave import Interleaving
from .row import Row

_MOST_ROWS_SURVEYED = 2**17  # per source, so that `shapes` is quick on any corpus


class TrainingRows:
    def __init__(
        self,
        corpora: Mapping[str, Corpus],
        weights: Mapping[str, float | None],
        *,
        seq_len: int,
        seed: int,
        mask_documents: bool,
    ) -> None:
        """Without weights, sources are blended by size and finish their epochs together."""
        self.names = list(corpora)
        self.seq_len = seq_len
        self._mask_documents = mask_documents
        self._rows = {
            name: (PackedRows if corpus.is_chat else JoinedRows)(corpus, seq_len, (seed, name))
            for name, corpus in corpora.items()
        }
        # Sorted, so that reordering the recipe changes no sample.
        self._sorted = sorted(corpora)
        # Converted through `str`, so that weights of 0.7 and 0.3 are exactly 7/10 and 3/10.
        parts = [
            Fraction(str(weights.get(name) or self._rows[name].pairs_per_epoch))
            for name in self._sorted
        ]
        self._turns = Interleaving(parts)
        self._shares = {n: part / sum(parts) for n, part in zip(self._sorted, parts, strict=True)}
        blend = [(n, corpora[n].fingerprint, str(share)) for n, share in self._shares.items()]
        self.fingerprint = hashlib.sha256(json.dumps(blend).encode()).hexdigest()

    def __getitem__(self, i: int) -> Row:
        source, earlier = self._turns[i]
        row = self._rows[self._sorted[source]][earlier]
        return row if self._mask_documents else row._replace(positions=np.arange(self.seq_len))

    def source_of(self, i: int) -> int:
        """Returns the source of row i, as an index into `names`."""
        return self.names.index(self._sorted[self._turns[i][0]])

    def samples(self, count: int) -> dict[str, int]:
        """Returns how many of the first `count` rows come from each source."""
        counts = dict(zip(self._sorted, self._turns.counts(count), strict=True))
        return {name: counts[name] for name in self.names}

    def shapes(self, count: int) -> RowShapes:
        """Returns how the first `count` rows are divided into documents.

        The result is empty when `mask_documents` is off, as each row then runs as one sequence.
        """
        used = self.samples(count).items() if self._mask_documents else ()
        return RowShapes.joined(
            self._rows[name].shapes(min(rows, _MOST_ROWS_SURVEYED)) for name, rows in used if rows
        )

    def epochs(self, count: int) -> dict[str, float]:
        """Returns how many epochs of each source the first `count` rows cover."""
        return {
            name: samples * self.seq_len / self._rows[name].pairs_per_epoch
            for name, samples in self.samples(count).items()
        }

    def rows_in_epoch(self, name: str) -> Fraction:
        """Returns how many rows of the blend it takes to go through one source once."""
        return Fraction(self._rows[name].pairs_per_epoch, self.seq_len) / self._shares[name]
