"""Scores one checkpoint after another, on a model that is built once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...checkpointing.checkpoint import Checkpoint
from ..engine.search import policy_of
from ..parallel.mesh import Mesh
from ..tracking.console import Console
from ..validation.evaluator import AnySet, FixedSet, Score
from .engines import fit_micro_batches, start_engine
from .evaluators import evaluators
from .job import Job, UserParts


class WeightScorer:
    """An engine that only scores. Every rank must construct it, and call each method."""

    def __init__(
        self,
        job: Job,
        mesh: Mesh,
        console: Console,
        sets: Sequence[AnySet],
        weights: Checkpoint | None,
        user: UserParts,
        *,
        interrupted: Callable[[], bool] = lambda: False,
        memory: Path | None = None,
    ) -> None:
        """Builds the job's model with `weights`, or else with its initial or pretrained ones.

        Its micro-batch is fitted to `sets`, and remembered in the folder `memory`.
        """
        with mesh.world.together():
            policy = user.backoff_policy or policy_of(job.recipe.training)
        fixed = [entry for entry in sets if isinstance(entry, FixedSet)]
        job = replace(job, sets=fixed, test_set=None)
        plan = job.eval_plan_for_files() if len(fixed) == len(sets) else job.eval_plan
        _, backoff = fit_micro_batches(job, mesh.world, plan, policy, memory)
        self._engine = start_engine(job, mesh, None, weights)
        self._evaluator = evaluators(self._engine, backoff, console, interrupted, user, sets)
        self._loaded = weights and weights.tensor_digest
        self.rows_per_pass = backoff.plan.forward_size

    def load(self, weights: Checkpoint) -> None:
        """Takes the weights of another checkpoint of the same run."""
        if weights.tensor_digest != self._loaded:
            self._loaded = None  # a load that fails may leave parts of both
            weights.load(self._engine.weights(), self._engine.mesh.world.host)
            self._loaded = weights.tensor_digest

    def score(self, sets: Sequence[AnySet], counters: Mapping[str, int] = {}) -> dict[str, Score]:
        """Returns the score of each set that was finished. Only rank 0 gets the results."""
        return self._evaluator.score(sets, counters)
