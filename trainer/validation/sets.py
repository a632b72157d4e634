"""The sets that are scored by their loss: from files, or from a user's loader."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ...data.config import Source
from ...data.rows.packing import ValidationRows
from ...data.rows.synced_loader import SyncedLoader
from ...data.tokens.corpus import Corpus
from ..errors import RunError
from ..tracking.measure import LOSS
from ..tracking.record import Record
from .config import MAX_SETS, SetOptions, ValidationConfig
from .documents import LOADER_FINGERPRINT, ScoredSet
from .evaluator import AnySet, FixedSet, Score
from .records import level_fields, paired_fields
from .schedule import Schedule
from .statistics import Estimate, estimate

Opener = Callable[[Source, str], Corpus]

log = logging.getLogger(__name__)


@dataclass
class FileSet(FixedSet):
    name: str
    schedule: Schedule
    options: SetOptions
    fingerprint: str
    rows: ValidationRows
    kind: str = "validation"

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def stored_documents(self) -> int:
        return int((self.rows.corpus.targets > 0).sum())

    def excerpts(self) -> Iterable[str]:
        return map(self.rows.corpus.excerpt, range(len(self.rows.corpus)))

    def fields(self, score: Score, baseline: ScoredSet | None) -> Record:
        # The test set is scored only once, so a baseline under its name is another set's.
        before = None if self.kind == "test" else baseline
        return _loss_fields(score, before, self.fingerprint, self.rows)

    def stored(self, score: Score) -> ScoredSet:
        origins = self.rows.corpus.origins(score.whole.document)
        return ScoredSet(self.name, self.fingerprint, score.whole, *origins)


@dataclass
class LoaderSet(AnySet):
    name: str
    schedule: Schedule
    options: SetOptions
    loader: SyncedLoader
    committed: dict[str, Any] | None = None  # a rolling loader's state after its last whole round
    fingerprint: str = LOADER_FINGERPRINT
    kind = "validation"

    def fields(self, score: Score, baseline: ScoredSet | None) -> Record:
        return _loss_fields(score, baseline, self.fingerprint, None)

    def stored(self, score: Score) -> ScoredSet:
        unknown = [None] * len(score.whole)
        return ScoredSet(self.name, self.fingerprint, score.whole, unknown, unknown)


def _loss_fields(
    score: Score, baseline: ScoredSet | None, fingerprint: str, rows: ValidationRows | None
) -> Record:
    """The loss covers every target that was scored.

    The standard error, `delta` and bits per byte use only the documents that were scored whole.
    """
    whole = estimate(score.whole) or Estimate(math.nan, None, 0)
    loss = Estimate(score.nats / score.targets, whole.stderr, whole.degrees_of_freedom)
    text_nats = float(score.text_nats.sum())
    return {
        **level_fields(LOSS, loss),
        **paired_fields(score.whole, baseline.scores if baseline else None),
        "bits_per_byte": text_nats / math.log(2) / score.utf8_bytes if score.utf8_bytes else None,
        "documents": score.documents,
        "whole_documents": len(score.whole),
        "tokens": score.targets,
        "samples": score.samples,
        "total_documents": len(rows.corpus) if rows else None,
        "total_samples": len(rows) if rows else None,
        "seconds": score.seconds,
        "fingerprint": fingerprint,
        "tokenizer": rows.corpus.tokenizer.fingerprint[:16] if rows else None,
        **({"aux": score.aux} if score.aux else {}),
    }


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
    return FileSet("test", Schedule(), SetOptions(), *packed, kind="test")


def _packed(corpus: Corpus, label: str, seq_len: int, pack: bool) -> tuple[str, ValidationRows]:
    fingerprint = hashlib.sha256(f"{corpus.fingerprint}/{seq_len}".encode()).hexdigest()[:16]
    return fingerprint, ValidationRows(corpus, seq_len, pack=pack, label=label)
