"""Sample prompts as sets: each has a text in place of a number, and a baseline like any other."""

import time
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ..inference.inference import Inference
from ..tasks.samples import SamplePrompt
from ..tasks.task import Prompting
from ..tracking.console import Console
from ..tracking.record import Record
from .config import RuleOptions
from .documents import ScoredSet
from .evaluator import FixedSet, Score
from .schedule import Schedule
from .statistics import DocumentScores


@dataclass(eq=False)
class SampleSet(FixedSet):
    name: str
    schedule: Schedule
    options: RuleOptions
    prompt: SamplePrompt
    prompting: Prompting
    kind = "sample"

    def __post_init__(self) -> None:
        self.fingerprint = self.prompt.fingerprint[:16]

    @property
    def measure(self) -> None:
        return None

    @property
    def size(self) -> int:
        return 0  # nothing is scored, so nothing is counted

    @property
    def stored_documents(self) -> int:
        return 1

    @property
    def family(self) -> Hashable:
        return SampleSet

    def excerpts(self) -> Iterable[str]:
        return [self.prompt.text]

    def fields(self, score: Score, baseline: ScoredSet | None) -> Record:
        return {
            "prompt": self.prompt.text,
            "text": score.answers[0],
            "baseline_text": baseline.answers[0] if baseline and baseline.answers else None,
            "samples": score.samples,
            "seconds": score.seconds,
            "fingerprint": self.fingerprint,
        }

    def stored(self, score: Score) -> ScoredSet:
        return ScoredSet(
            self.name, self.fingerprint, score.whole, [None], [None], score.answers, [None]
        )


@dataclass(frozen=True)
class SampleEvaluator:
    inference: Inference
    console: Console

    def score(
        self, sets: Sequence[SampleSet], counters: Mapping[str, int], done: Collection[str] = ()
    ) -> dict[str, Score]:
        if not (wanted := [entry for entry in sets if entry.name not in done]):
            return {}
        started = time.perf_counter()
        generated = self.inference.generate(
            [entry.prompt.request for entry in wanted],
            wanted[0].prompting.decode,
            partial(self.console.scoring, "samples", unit="prompts"),
        )
        if generated is None:
            return {}
        seconds = (time.perf_counter() - started) / len(wanted)
        score = partial(Score, 0, targets=1, whole=DocumentScores.of_whole_set(0), seconds=seconds)
        return {
            entry.name: score(answers=[entry.prompt.answer(tokens)])
            for entry, tokens in zip(wanted, generated, strict=True)
        }
