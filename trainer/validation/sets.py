"""The two kinds of validation set, from files or from a user's loader, and a set's `Score`."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data.config import Source
from ...data.rows.packing import ValidationRows
from ...data.rows.synced_loader import SyncedLoader
from ...data.tokens.corpus import Corpus
from ..errors import RunError
from .config import MAX_SETS, SetOptions, ValidationConfig
from .schedule import Schedule
from .statistics import NO_SCORES, DocumentScores

Opener = Callable[[Source, str], Corpus]

log = logging.getLogger(__name__)


@dataclass
class FileSet:
    name: str
    schedule: Schedule
    options: SetOptions
    fingerprint: str
    rows: ValidationRows


@dataclass
class LoaderSet:
    name: str
    schedule: Schedule
    options: SetOptions
    loader: SyncedLoader
    committed: dict[str, Any] | None = None  # a rolling loader's state after its last whole round
    fingerprint: str = "loader"


AnySet = FileSet | LoaderSet


@dataclass
class Score:
    """The totals from scoring one set in one round."""

    samples: int
    nats: float = 0.0
    targets: int = 0
    documents: int = 0  # how many had at least one target scored
    whole: DocumentScores = NO_SCORES  # the documents that had all their targets scored
    # For bits per byte: each such document's loss without its closing tokens, and their total size.
    text_nats: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    utf8_bytes: int = 0
    seconds: float = 0.0
    aux: dict[str, float] = field(default_factory=dict)


def file_sets(
    config: ValidationConfig,
    opener: Opener,
    seq_len: int,
    pack: bool,
    global_batch_size: int,
    *,
    with_deferred: bool = True,
) -> list[FileSet]:
    sets: list[FileSet] = []
    for name, source in config.sets.items():
        if source.deferred and not with_deferred:
            continue
        label = f"validation.sets.{name}"
        if source.weight is not None:
            log.warning("%s: weight is ignored, because each set is scored on its own", label)
        corpus = opener(source, label)
        parts = {name: corpus}
        if source.split_by:
            parts = {f"{name}/{value}": part for value, part in corpus.split().items()}
        if len(parts) > 1 and config.multiple_validation_sets is False:
            raise RunError(
                f"{label}: split_by makes {len(parts)} sets, but multiple_validation_sets is "
                "false; remove one of them"
            )
        if len(sets) + len(parts) > MAX_SETS:
            raise RunError(f"{label}: a run may have {MAX_SETS:,} sets; split by a coarser field")
        schedule = Schedule.of(config, source, global_batch_size)
        sets += [
            FileSet(key, schedule, source, *_packed(part, label, seq_len, pack))
            for key, part in parts.items()
        ]
    return sets


def check_distinct(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise RunError(f"validation: two sets are named {repeated[0]}")


def held_out_set(
    config: ValidationConfig,
    name: str,
    corpus: Corpus,
    seq_len: int,
    pack: bool,
    global_batch_size: int,
) -> FileSet:
    """Makes a set of the documents that a training source holds out."""
    schedule = Schedule.of(config, SetOptions(), global_batch_size)
    return FileSet(name, schedule, SetOptions(), *_packed(corpus, corpus.label, seq_len, pack))


def open_test_set(source: Source, opener: Opener, seq_len: int, pack: bool) -> FileSet:
    """Opens the test set, which is scored whole and has no rounds of its own."""
    label = "validation.test"
    if source.weight is not None:
        log.warning("%s: weight is ignored", label)
    packed = _packed(opener(source, label), label, seq_len, pack)
    return FileSet("test", Schedule(), SetOptions(), *packed)


def _packed(corpus: Corpus, label: str, seq_len: int, pack: bool) -> tuple[str, ValidationRows]:
    fingerprint = hashlib.sha256(f"{corpus.fingerprint}/{seq_len}".encode()).hexdigest()[:16]
    return fingerprint, ValidationRows(corpus, seq_len, pack=pack, label=label)
