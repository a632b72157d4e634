"""Gathers the report's Samples section: each prompt's answers by round, and the baseline's."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from ..tracking.record import Record
from .runs import Run


@dataclass(frozen=True)
class SampleAnswer:
    steps: list[int]  # consecutive rounds that gave the same text
    text: str


@dataclass(frozen=True)
class AnswerHistory:
    """One run's answers to one prompt."""

    run: str
    name: str  # the prompt's, in its latest round
    baseline: str | None
    answers: list[SampleAnswer]  # newest first
    options_changed: bool


def answers_by_prompt(runs: Sequence[Run]) -> dict[str, list[AnswerHistory]]:
    """Matches prompts by their text, since a prompt's number changes when the list is edited."""
    found: dict[str, list[AnswerHistory]] = {}
    for run in runs:
        by_prompt: dict[str, list[Record]] = {}
        for record in run.samples:
            by_prompt.setdefault(record["prompt"], []).append(record)
        for prompt, records in by_prompt.items():
            found.setdefault(prompt, []).append(_history(run, records))
    return found


def _history(run: Run, records: Sequence[Record]) -> AnswerHistory:
    first, last = records[0], records[-1]
    baseline = last.get("baseline_text")
    if baseline is None and last["step"] == 0 and not run.lineage.baseline_from:
        baseline = last["text"]
    answers = [
        SampleAnswer([record["step"] for record in same], text)
        for text, same in groupby(records, key=lambda record: record["text"])
    ]
    changed = first.get("fingerprint") != last.get("fingerprint")
    return AnswerHistory(run.name, last["set"], baseline, answers[::-1], changed)
