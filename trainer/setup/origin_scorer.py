"""Scores sets on the model that the work began from, with an engine that is then thrown away."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...checkpointing.checkpoint import Checkpoint
from ...data.reading.revisions import Revisions
from ..devices import release_memory
from ..errors import USER_ERRORS
from ..model.config import ModelConfig
from ..model.saved import is_own_module
from ..parallel.layout import choose_layout
from ..parallel.mesh import Mesh
from ..saving.config import CheckpointConfig
from ..state import TrainState
from ..tracking.console import Console
from ..tracking.lineage import Origin
from ..validation.evaluator import AnySet, Score
from ..validation.sets import LoaderSet
from .baseline import WeightsGone, check_scoring
from .job import Job, StartingPoint, UserParts
from .origins import open_origin, scoring_of
from .planning import model_spec_of
from .released import Precedent
from .weight_scorer import WeightScorer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OriginScorer:
    """Scores the origin: the model that a run's changes are measured from."""

    job: Job
    user: UserParts
    mesh: Mesh
    console: Console
    interrupted: Callable[[], bool] = lambda: False

    def __call__(self, origin: Origin, sets: Sequence[AnySet]) -> tuple[Origin, dict[str, Score]]:
        """Scores what a round at step 0 would have. Every rank must call this.

        Returns the origin with its commits pinned, and on rank 0 the scores. Raises `WeightsGone`
        if the model cannot be had.
        """
        world = self.mesh.world
        # Scoring would use up these loaders, or move their place.
        spent = [s for s in sets if isinstance(s, LoaderSet) and not _restarts(s)]
        for entry in spent:
            log.warning("%s has no baseline, as its loader cannot be read once more", entry.name)
        if not (sets := [entry for entry in sets if entry not in spent]):
            return origin, {}
        try:
            weights, is_step_zero = open_origin(origin, world)
            job = world.first_then_others(
                "finding the baseline's model", lambda: self._job(origin, weights, is_step_zero)
            )
        except USER_ERRORS as error:
            raise WeightsGone(str(error)) from None
        scoring = scoring_of(job.identity())
        if not origin.scoring:
            pinned = {"scoring": scoring, "revisions": job.precedent.revisions.commits}
            origin = origin.model_copy(update=pinned)
        check_scoring(origin.model_copy(update={"scoring": scoring}), self.job)
        choose_layout(job.recipe.parallelism, world.size, job.model_spec.divisibility)

        named = weights.path if weights else job.recipe.model.from_pretrained
        source = named or f"the weights of seed {origin.seed}"
        if origin.is_guess and not is_step_zero:
            log.warning(
                "The origin has no record of its first weights. Its recipe says %s; if that was "
                "edited on a resume, give the right model as validation.baseline_from",
                source,
            )
        log.info("Scoring the baseline of %d set(s) on %s", len(sets), source)
        scores = WeightScorer(
            job, self.mesh, self.console, sets, weights, self.user, interrupted=self.interrupted
        ).score(sets)
        release_memory()
        return origin, scores

    def _job(self, origin: Origin, weights: Checkpoint | None, is_step_zero: bool) -> Job:
        """Returns the job with the origin's model in place of its own, and nothing to train."""
        recipe, user = self.job.recipe, UserParts()
        values, tokenizer = ({}, None) if is_step_zero else (origin.model, origin.tokenizer)
        model = ModelConfig.model_validate(values or {})
        if weights and self.user.model and is_own_module(weights.path):
            model, tokenizer, user = recipe.model, recipe.data.tokenizer, self.user
        # Whether a model's own code may run is for this recipe to say, not for a stored one.
        trusted = {"trust_remote_code": recipe.model.trust_remote_code}
        recipe = recipe.model_copy(
            update={
                "seed": origin.seed,
                "model": model.model_copy(update=trusted),
                "data": recipe.data.model_copy(update={"tokenizer": tokenizer}),
                "checkpoint": CheckpointConfig(),
            }
        )
        precedent = Precedent(self.job.precedent.behaviour, Revisions(origin.revisions))
        start = StartingPoint(TrainState(), weights, is_new_run=False)
        spec = model_spec_of(recipe, user, start, precedent)
        spec.check_weights()
        job = replace(self.job, recipe=recipe, precedent=precedent, model_spec=spec)
        return replace(job, train_plan=None, train_rows=None)


def _restarts(entry: LoaderSet) -> bool:
    return not (entry.loader.single_pass or entry.schedule.rolling)
