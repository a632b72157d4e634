"""Builds the parts that training and scoring both need.

The cheap steps come first, so that a mistake is reported before time is spent loading a model.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

from ..engine.backoff import Backoff
from ..engine.engine import Engine
from ..engine.search import policy_of
from ..parallel.blocks import Execution
from ..parallel.world import World
from ..recipe.recipe import Recipe
from ..saving.user_loaders import UserLoaders
from ..training.stopping import Stop
from ..validation.decisions import Decisions
from ..validation.evaluator import AnySet, Evaluator
from ..validation.rounds import Validator
from ..validation.steering import Steering
from .baseline import Baseline, find_baseline
from .compilation import settle_compilation
from .engines import fit_micro_batches, start_engine
from .evaluators import evaluators
from .guards import check_resume, check_same_weights
from .job import Job, StartingPoint, UserParts
from .loaders import open_loaders
from .origin_scorer import OriginScorer
from .planning import plan_job
from .session import Session

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    job: Job
    loaders: UserLoaders
    sets: list[AnySet]
    baseline: Baseline
    decisions: Decisions
    steering: Steering
    engine: Engine
    evaluator: Evaluator
    stop: Stop
    train_backoff: Backoff | None


def build_parts(
    recipe: Recipe,
    user: UserParts,
    session: Session,
    start: StartingPoint,
    *,
    training: bool,
    run_dir: Path | None,
) -> Parts:
    """Checks the recipe, then builds the loaders, engine and evaluator. Every rank must call this.

    The checks that do not need the model run before it is built. This function also brings
    `start.state` up to date with any sets that were added, changed or removed.
    """
    world, state, weights = session.world, start.state, start.weights
    with world.together():
        policy = user.backoff_policy or policy_of(recipe.training)
    job = _checked_job(recipe, user, world, start, training)
    mesh = job.mesh(world)
    with world.together("making its loaders"):
        loaders = open_loaders(mesh, job, user)

    sets: list[AnySet] = [*job.sets, *loaders.sets]
    fingerprints = {entry.name: entry.fingerprint for entry in sets}
    test = {"validation.test": job.test_set.fingerprint} if job.test_set else {}
    world.agree("the validation sets", fingerprints | test)
    world.agree("when the sets are scored", {entry.name: entry.schedule for entry in sets})
    budgets = {s.name: (s.budget, s.protected_by) for s in sets}
    world.agree("the sets' budgets", budgets)
    decisions = job.decisions(sets, watching=run_dir is not None)
    changed, steering = state.match_sets(fingerprints, warn=start.resume), job.steering(sets)
    decisions.forget_changed(state, changed)
    score_origin = OriginScorer(job, user, mesh, session.console)
    baseline = find_baseline(job, start, sets, world, score_origin)
    if baseline.moved:
        log.warning("Changes are measured from another baseline after step %d", state.step)
        decisions.forget_baseline(state)
        changed = set(fingerprints)
    steering.forget_changed(state, changed)
    if weights and start.resume:
        loaders.restore(weights)
        log.info("%s from %s", "Branching" if start.branches else "Resuming", weights.path)

    eval_plan = job.eval_plan if loaders.sets else job.eval_plan_for_files()
    memory = run_dir / "memory" if run_dir else None
    train_backoff, eval_backoff = fit_micro_batches(job, world, eval_plan, policy, memory)
    engine = start_engine(job, mesh, user.model, weights, resume=start.resume)
    stop = Stop(job.recipe.training, decisions.reason_to_stop, world, state.step, session.started)
    scored = [*job.fixed_sets, *loaders.sets]
    evaluator = evaluators(engine, eval_backoff, session.console, stop.interrupted, user, scored)
    return Parts(
        job, loaders, sets, baseline, decisions, steering, engine, evaluator, stop, train_backoff
    )


def build_validator(parts: Parts, *, run_dir: Path | None) -> Validator:
    """Builds a validator that stores its per-document scores in `run_dir`."""
    job, baseline = parts.job, parts.baseline
    return Validator(
        job.recipe.validation,
        parts.sets,
        job.test_set,
        parts.evaluator,
        parts.decisions,
        parts.steering,
        parts.engine.mesh.world,
        run_dir,
        dict(baseline.scores),
        step_zero_is_baseline=baseline.lineage.baseline is None,
    )


def _checked_job(
    recipe: Recipe, user: UserParts, world: World, start: StartingPoint, training: bool
) -> Job:
    """Plans the job, and checks that it suits the checkpoint and is the same on every rank."""
    weights, defaults = start.weights, world.device.defaults

    def plan() -> Job:
        job = plan_job(recipe, world.size, user, training=training, start=start, defaults=defaults)
        job.model_spec.check_weights()
        return job

    job = world.first_then_others("preparing the data and the model's files", plan)
    with world.together():
        if weights and start.resume:
            check_resume(weights, job, branches=start.branches)
        elif weights:
            check_same_weights(weights, job)
    job = settle_compilation(job, world)
    execution = job.execution(defaults)
    world.agree("the run", _shared_settings(job, execution))
    for limitation in world.device.limitations(execution.dtype, execution.compile):
        log.warning(limitation)
    return job


def _shared_settings(job: Job, execution: Execution) -> dict[str, str]:
    """Returns the settings that would hang a job or skew its results if ranks differed on them.

    Data paths are left out, because they may differ from node to node.
    """
    recipe, settings = job.recipe.resolved(), job.identity() | job.precedent.revisions.commits
    for section in ("training", "optimizer", "validation", "parallelism", "checkpoint"):
        settings |= {f"{section}.{key}": value for key, value in recipe[section].items()}
    for name, source in (job.recipe.data.train or {}).items() if job.corpora else ():
        settings[job.corpora[name].label] = job.corpora[name].fingerprint[:16], source.weight
    # Compare the resolved values, because `auto` means different things on different GPUs.
    settings |= {"training.precision": execution.dtype, "training.compile": execution.compile}
    settings["the model's shortcuts"] = job.model_spec.notes  # each rank probes for itself
    # These are compared later, by fingerprint.
    for key in ("sets", "tasks", "samples", "validation_set_names", "test"):
        settings.pop(f"validation.{key}", None)
    return {key: str(value) for key, value in settings.items()}
