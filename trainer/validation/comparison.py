"""Pairs two models' scores of a set, document by document.

Losses per token can be subtracted only where both models predict the same tokens. Otherwise each
document's loss is taken in bits and divided by its bytes, which do not depend on the tokenizer.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...data.tokens.corpus import Corpus, Ints
from ...data.tokens.pairing import (
    TokenAgreement,
    altered_documents,
    keys_among,
    shared_documents,
    text_targets,
    token_agreement,
)
from ..tracking.measure import Measure
from ..tracking.record import Record
from ..tracking.verdicts import Change, judge
from .documents import ScoredSet
from .evaluator import Score
from .statistics import NO_SCORES, DocumentScores, differences, estimate
from .task_sets import NO_MEAN, TaskSet

Unit = Literal["nats_per_token", "bits_per_byte"]
OWN_TEMPLATES = "each model is prompted with its own chat template"


@dataclass(frozen=True)
class ComparedSet:
    record: Record  # of the kind "comparison"
    # B minus A for each paired document. In bits per byte, `nats` holds bits and `targets` bytes.
    changes: DocumentScores
    describe: Callable[[int], tuple[str | None, int | None, str]]  # its file, line and excerpt
    # For a task's metric: each question's value and answer, from A and from B.
    answers: tuple[ScoredSet, ScoredSet] | None = None


@dataclass(frozen=True)
class PairedSet:
    """A set whose document i is the same text in both corpora, and how its scores will pair."""

    name: str
    corpora: tuple[Corpus, Corpus]  # under A's tokenizer and under B's
    unit: Unit
    with_closing: bool  # whether the targets that close a document or a reply count
    sizes: Ints  # each document's targets, or its bytes
    notes: tuple[str, ...]

    def scores(self, score: Score) -> DocumentScores:
        """Returns one model's loss on each document, and the document's size, in `unit`."""
        nats = score.whole.nats if self.with_closing else score.text_nats
        loss = nats / math.log(2) if self.unit == "bits_per_byte" else nats
        return DocumentScores(score.whole.document, loss, self.sizes[score.whole.document])

    def describe(self, document: int) -> tuple[str | None, int | None, str]:
        (file,), (line,) = self.corpora[0].origins(np.array([document]))
        return file, line, self.corpora[0].excerpt(document)

    def compared(self, a: Mapping[str, Score], b: Mapping[str, Score]) -> ComparedSet:
        fields, changes = _difference(self.scores(a[self.name]), self.scores(b[self.name]))
        assert len(changes) == len(self.sizes)
        record = _empty_record(self.name, self.notes) | fields | {"unit": self.unit}
        return ComparedSet(record, changes, self.describe)


@dataclass(frozen=True)
class PairedTask:
    """One metric of a task, whose question i is the same for both models."""

    sets: tuple[TaskSet, TaskSet]  # as A is asked it, and as B is
    notes: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.sets[0].name

    def describe(self, document: int) -> tuple[str | None, int | None, str]:
        question = self.sets[0].metric.questions[document]
        return question.file, question.line, question.excerpt

    def compared(self, a: Mapping[str, Score], b: Mapping[str, Score]) -> ComparedSet:
        first, second, scores = *self.sets, (a[self.name], b[self.name])
        fields, changes = _difference(scores[0].whole, scores[1].whole)
        notes = [*self.notes, *([] if first.metric.is_mean else [NO_MEAN])]
        notes += [
            f"{entry.cut_questions:,} of the questions are cut to fit seq_len for {letter}"
            for letter, entry in zip("AB", self.sets, strict=True)
            if entry.cut_questions
        ]
        record = _empty_record(self.name, notes) | fields | first.measure.labels()
        record |= {"unit": first.measure.name, "documents": first.size, "size": first.size}
        if not first.metric.is_mean:
            return ComparedSet(record, NO_SCORES, self.describe)
        answers = first.stored(scores[0]), second.stored(scores[1])
        return ComparedSet(record, changes, self.describe, answers)


@dataclass(frozen=True)
class SkippedSet:
    name: str
    reason: str

    def compared(self, a: Mapping[str, Score], b: Mapping[str, Score]) -> ComparedSet:
        record = _empty_record(self.name, [f"not compared, because {self.reason}"])
        return ComparedSet(record, NO_SCORES, lambda document: (None, None, ""))


def pair(name: str, a: Corpus, b: Corpus, notes: Sequence[str] = ()) -> PairedSet | SkippedSet:
    """Keeps the documents that both models can be scored on, and chooses the unit."""
    notes, (here, there) = list(notes), shared_documents(a, b)
    if not len(here):
        return SkippedSet(name, "no document has the same text to score for both models")
    if left_out := _left_out(a, b, here, there):
        notes.append(left_out)
    if a.chat_template != b.chat_template:
        notes.append(OWN_TEMPLATES)
    a, b = a.subset(here, a.label), b.subset(there, b.label)

    agreement = token_agreement(a, b)
    same_eos = a.tokenizer.eos_id == b.tokenizer.eos_id
    with_closing = same_eos and agreement == TokenAgreement.TARGETS
    unit: Unit = "nats_per_token" if agreement else "bits_per_byte"
    sizes = a.targets if with_closing else text_targets(a) if agreement else a.utf8_bytes
    if not len(scored := np.flatnonzero((sizes > 0) & (a.targets > 0) & (b.targets > 0))):
        return SkippedSet(name, "it has no reply to score")
    if agreement and not with_closing:
        notes.append("the closing tokens are left out, as the models' end tokens differ")
    if not (agreement or a.is_chat):
        notes += _altered_text(a, b)
    if len(scored) == 1:
        notes.append("one document gives no interval")
    corpora = a.subset(scored, a.label), b.subset(scored, b.label)
    return PairedSet(name, corpora, unit, with_closing, sizes[scored], tuple(notes))


def compare_scores(
    sets: Sequence[PairedSet | PairedTask | SkippedSet], a: dict[str, Score], b: dict[str, Score]
) -> list[ComparedSet]:
    """Returns B minus A for each set, with verdicts that allow for the number of sets."""
    compared = [entry.compared(a, b) for entry in sets]
    records = [entry.record for entry in compared]
    changes = [
        Change.in_measure(Measure.of(r), r["difference"], r["difference_stderr"], r["documents"])
        if r["documents"]
        else None
        for r in records
    ]
    for record, verdict in zip(records, judge(changes), strict=True):
        record["verdict"] = verdict
    return compared


def _left_out(a: Corpus, b: Corpus, here: Ints, there: Ints) -> str | None:
    """Says how many documents are not among the shared ones, and where the first is."""
    only_a, only_b = (np.setdiff1d(np.arange(len(c)), kept) for c, kept in ((a, here), (b, there)))
    only_b = only_b[~keys_among(b.index["key"][only_b], a.index["key"])]  # count each one once
    if not (count := len(only_a) + len(only_b)):
        return None
    first = a.place(only_a[0]) if len(only_a) else b.place(only_b[0])
    return (
        f"left out {count:,} document{'s' * (count > 1)} with other text to score, or none, for "
        f"one of the models (such as {first})"
    )


def _altered_text(a: Corpus, b: Corpus) -> list[str]:
    counts = {"A": altered_documents(a), "B": altered_documents(b)}
    return [
        f"{model}'s tokenizer alters the text of {altered} of the {checked} documents checked, "
        f"which may flatter {model}"
        for model, (altered, checked) in counts.items()
        if altered
    ]


def _difference(a: DocumentScores, b: DocumentScores) -> tuple[Record, DocumentScores]:
    """Returns the results in a comparison's record, and B minus A for each document."""
    changes = differences(b, a)
    mean_a, mean_b, change = estimate(a), estimate(b), estimate(changes)
    assert mean_a and mean_b and change
    low, high = change.interval() or (None, None)
    fields = {
        "a": mean_a.mean,
        "b": mean_b.mean,
        "difference": change.mean,
        "difference_stderr": change.stderr,
        "difference_low": low,
        "difference_high": high,
        "documents": len(changes),
        "size": int(changes.targets.sum()),
    }
    return fields, changes


def _empty_record(name: str, notes: Sequence[str]) -> Record:
    ends = ("difference_low", "difference_high")
    return {
        "kind": "comparison",
        "set": name,
        "unit": "nats_per_token",
        **dict.fromkeys(("a", "b", "difference", "difference_stderr", *ends)),
        "documents": 0,
        "size": 0,
        "verdict": "unclear",
        **({"note": "; ".join(notes)} if notes else {}),
    }
