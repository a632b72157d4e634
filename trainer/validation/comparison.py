"""Pairs two models' scores of a set, document by document."""

from collections.abc import Callable
from dataclasses import dataclass

from ..tracking.record import Record
from .statistics import DocumentScores


@dataclass(frozen=True)
class ComparedSet:
    record: Record  # of the kind "comparison"
    # B minus A for each paired document. In bits per byte, `nats` holds bits and `targets` bytes.
    changes: DocumentScores
    describe: Callable[[int], tuple[str | None, int | None, str]]  # its file, line and excerpt
