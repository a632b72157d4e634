"""Deals a source's documents into buckets, each small enough to be shuffled in memory.

An epoch takes the buckets in a random order, and shuffles each as it comes to it. So a rank holds a
bucket or two, and one number for each of the others, however large the source is.

That mixes well only if every bucket is a fair sample of the source, which may be sorted by topic.
So the source is cut into some 16,000 strata, and a bucket takes one short run of documents from
each. Runs, and not single documents, keep down the number of reads of the index. A source of one
bucket is simply shuffled. Runs resume by this arithmetic, so it must not change.
"""

from dataclasses import dataclass

import numpy as np

from ..tokens.corpus import Corpus, Ints
from .shuffle import scramble

BUCKET_DOCUMENTS = 1 << 18
RUN = 16


@dataclass(frozen=True)
class Buckets:
    documents: int
    count: int

    @classmethod
    def of(cls, corpus: Corpus) -> "Buckets":
        return cls(len(corpus), 1 if corpus.in_one_piece else -(-len(corpus) // BUCKET_DOCUMENTS))

    def members(self, bucket: int) -> Ints:
        """Returns a bucket's documents, in rising order."""
        strata = np.arange(-(-self.documents // (RUN * self.count)))
        runs = strata * self.count + (bucket + self._rotations(strata)) % self.count
        documents = (RUN * runs[:, None] + np.arange(RUN)).ravel()
        return documents[documents < self.documents]

    def owners(self, documents: Ints) -> Ints:
        """Returns the bucket of each document."""
        strata, places = np.divmod(documents // RUN, self.count)
        return (places - self._rotations(strata)) % self.count

    def _rotations(self, strata: Ints) -> Ints:
        """Each stratum is dealt from another bucket on, so that no pattern in the files is kept."""
        return (scramble(strata.astype(np.uint64)) % np.uint64(self.count)).astype(np.int64)
