"""Blends the training sources into one endless sequence of rows.

For given data and settings, row i depends only on the seed, the blend's segments and i, not on
which rows were read before. So any rank can build any row, and a resume has no reader to restore.
"""

import copy
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Self

import numpy as np

from ..tokens.corpus import Corpus
from .epochs import JoinedRows, PackedRows
from .heaviest_batch import RowShapes
from .row import Row
from .segments import Blend

_MOST_ROWS_SURVEYED = 2**17  # per source, so that `shapes` is quick on any corpus


class TrainingRows:
    """The rows of a training run, which can be read by index in any order."""

    def __init__(
        self,
        corpora: Mapping[str, Corpus],
        weights: Mapping[str, float | None],
        *,
        seq_len: int,
        seed: int,
        mask_documents: bool,
        first_names: Mapping[str, str] = {},
    ) -> None:
        """Without weights, sources are blended by size and finish their epochs together.

        A source that was renamed keeps its order by its entry in `first_names`.
        """
        self.names = list(corpora)
        self.seq_len = seq_len
        self._mask_documents = mask_documents
        keys = {name: first_names.get(name, name) for name in corpora}
        self._rows = {
            name: (PackedRows if c.is_chat else JoinedRows)(c, seq_len, (seed, keys[name]))
            for name, c in corpora.items()
        }
        # Sorted, so that reordering the recipe changes no sample.
        self._sorted = sorted(corpora, key=lambda name: (keys[name], name))
        self.blend = Blend().changed(0, self.weights(weights))

    def weights(self, given: Mapping[str, float | None]) -> dict[str, float]:
        """Returns the weights in the order for a `Blend`, with its size for a source with none."""
        return {
            name: self._rows[name].pairs_per_epoch if (w := given.get(name)) is None else w
            for name in self._sorted
        }

    def blended(self, blend: Blend) -> Self:
        """Returns the rows of the same sources under another blend."""
        rows = copy.copy(self)
        rows.blend = blend
        return rows

    def __getitem__(self, i: int) -> Row:
        name, earlier = self.blend[i]
        row = self._rows[name][earlier]
        return row if self._mask_documents else row._replace(positions=np.arange(self.seq_len))

    def samples(self, count: int) -> dict[str, int]:
        """Returns how many of the first `count` rows come from each source."""
        counts = self.blend.samples(count)
        return {name: counts[name] for name in self.names}

    def shapes(self, count: int, steered: Collection[str] = ()) -> RowShapes:
        """Returns how the first `count` rows are divided into documents.

        The `steered` sources may come to give nearly all of them. The result is empty when
        `mask_documents` is off, as each row then runs as one sequence.
        """
        used = self.samples(count) | dict.fromkeys(steered, count) if self._mask_documents else {}
        return RowShapes.joined(
            self._rows[name].shapes(min(n, _MOST_ROWS_SURVEYED)) for name, n in used.items() if n
        )

    def epochs(self, count: int) -> dict[str, float]:
        """Returns how many epochs of each source the first `count` rows cover."""
        return {
            name: samples * self.seq_len / self._rows[name].pairs_per_epoch
            for name, samples in self.samples(count).items()
        }

    def rows_for_epochs(self, name: str, epochs: Fraction) -> Fraction | None:
        """Returns how many rows of the blend it takes to go through a source so many times."""
        return self.blend.rows_until(name, epochs * self._rows[name].pairs_per_epoch / self.seq_len)
