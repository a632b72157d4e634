"""Builds the evaluator of each kind of set, all on one engine."""

from collections.abc import Callable

from ..engine.backoff import Backoff
from ..engine.engine import Engine
from ..inference.inference import Inference
from ..tracking.console import Console
from ..validation.evaluator import Evaluators
from ..validation.sample_sets import SampleEvaluator
from ..validation.scoring import Scorer
from ..validation.task_sets import TaskEvaluator
from .job import UserParts


def evaluators(
    engine: Engine,
    backoff: Backoff,
    console: Console,
    interrupted: Callable[[], bool],
    user: UserParts,
) -> Evaluators:
    losses = Scorer(engine, backoff, console, interrupted, mix_sets=user.model is None)
    inference = Inference(engine, backoff, interrupted)
    return Evaluators(
        {
            "validation": losses,
            "test": losses,
            "task": TaskEvaluator(inference, engine.mesh.world, console),
            "sample": SampleEvaluator(inference, console),
        }
    )
