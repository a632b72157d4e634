"""Computes losses and their error bars, with the document as the sampling unit.

The tokens of a document are not independent, so an error bar over tokens would be too narrow. A
change from the baseline is estimated from each document's own change. That pairing cancels out how
hard the document is, so the change usually has a much smaller error than the loss.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit


@dataclass(frozen=True, eq=False)
class DocumentScores:
    """The id, summed loss and target count of each document that a round scored whole.

    A task's question is a document of one target, whose metric stands in place of the loss. The
    same formulas then give the plain mean over questions, and its standard error.
    """

    document: NDArray[np.int64]
    nats: NDArray[np.float64]
    targets: NDArray[np.int64]

    @classmethod
    def of_values(cls, values: ArrayLike, documents: NDArray[np.int64] | None = None) -> Self:
        each = np.asarray(values, np.float64)
        ids = np.arange(len(each)) if documents is None else documents
        return cls(ids, each, np.ones(len(each), np.int64))

    @classmethod
    def of_whole_set(cls, value: float) -> Self:
        """Holds a result that no single document has, such as BLEU, under the id -1."""
        return cls.of_values([value], np.array([-1]))

    @property
    def documents(self) -> int:
        return int(np.count_nonzero(self.document >= 0))

    def __len__(self) -> int:
        return len(self.document)


NO_SCORES = DocumentScores(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64))


@dataclass(frozen=True)
class Estimate:
    mean: float  # nats per target, or a task's metric
    stderr: float | None
    degrees_of_freedom: float

    def interval(self) -> tuple[float, float] | None:
        """Returns the 95% interval. It uses Student's t, as a set may have only a few documents."""
        if self.stderr is None:
            return None
        margin = float(stdtrit(self.degrees_of_freedom, 0.975)) * self.stderr
        return self.mean - margin, self.mean + margin


def estimate(scores: DocumentScores) -> Estimate | None:
    """Returns the loss in nats per target and its standard error, or None without documents.

    The loss is a ratio of two sums over documents, so the error is that of a ratio estimator.
    """
    count, total = len(scores), int(scores.targets.sum())
    if total == 0:
        return None
    with np.errstate(all="ignore"):  # a non-finite score is reported as it is
        mean = float(scores.nats.sum()) / total
        spread = float(np.square(scores.nats - mean * scores.targets).sum())
    stderr = math.sqrt(spread * count / (count - 1)) / total if count > 1 else None
    return Estimate(mean, stderr, count - 1)


def differences(scores: DocumentScores, baseline: DocumentScores) -> DocumentScores:
    """Returns each document's nats minus its nats in `baseline`, for the documents in both."""
    shared, here, there = np.intersect1d(scores.document, baseline.document, return_indices=True)
    with np.errstate(all="ignore"):
        return DocumentScores(
            shared, scores.nats[here] - baseline.nats[there], scores.targets[here]
        )


def weighted_average(parts: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    """Averages independent estimates, with Welch-Satterthwaite degrees of freedom."""
    shares = np.array(weights, dtype=np.float64) / sum(weights)
    with np.errstate(all="ignore"):
        mean = float(shares @ [part.mean for part in parts])
        if any(part.stderr is None for part in parts):
            return Estimate(mean, None, 0)
        variances = np.square(shares * np.array([part.stderr for part in parts]))
        freedoms = np.array([part.degrees_of_freedom for part in parts])
        variance, spread = variances.sum(), (variances**2 / freedoms).sum()
        freedom = variance**2 / spread if spread > 0 else freedoms.sum()
    return Estimate(mean, math.sqrt(variance), float(freedom))
