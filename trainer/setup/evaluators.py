"""Builds the evaluator of each kind of set, all on one engine."""

from collections.abc import Callable, Sequence

from ..engine.backoff import Backoff
from ..engine.engine import Engine
from ..inference.inference import Inference
from ..tracking.console import Console
from ..validation.evaluator import AnySet, Evaluators
from ..validation.sample_sets import SampleEvaluator
from ..validation.scoring import Scorer
from ..validation.sets import FileSet, LoaderSet
from ..validation.task_sets import TaskEvaluator
from .job import UserParts


def evaluators(
    engine: Engine,
    backoff: Backoff,
    console: Console,
    interrupted: Callable[[], bool],
    user: UserParts,
    sets: Sequence[AnySet],
) -> Evaluators:
    rows = sum(entry.samples_per_round for entry in sets if isinstance(entry, FileSet))
    most_rows = None if any(isinstance(entry, LoaderSet) for entry in sets) else rows
    losses = Scorer(engine, backoff, console, interrupted, user.model is None, most_rows)
    inference = Inference(engine, backoff, interrupted)
    return Evaluators(
        {
            "validation": losses,
            "test": losses,
            "task": TaskEvaluator(inference, engine.mesh.world, console),
            "sample": SampleEvaluator(inference, console),
        }
    )
