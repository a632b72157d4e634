"""Starts or resumes a run: builds its parts and hands them to the training loop."""

import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ...checkpointing.lock import lock_run
from ...checkpointing.store import CheckpointStore
from ..errors import RunError
from ..loop import Loop
from ..parallel.copying import refusing_gradients
from ..parallel.world import World
from ..recipe.recipe import Recipe
from ..report.page import write_report
from ..saving.saver import RunDescription, Saver
from ..state import TrainState
from ..tracking.journal import Journal
from ..tracking.log import check_dashboards
from ..tracking.record import LONG_LOG, Record, metrics_path
from ..tracking.status_writer import StatusWriter
from ..tracking.tail import records_at
from ..training.meter import Meter
from ..training.profiling import Profiler
from ..training.step import Stepper
from ..training.streams import FileStream, LoaderStream, Stream
from ..validation.rounds import Validator
from .branching import inherit_batch_sizes, inherit_best
from .job import StartingPoint, UserParts
from .parts import Parts, build_parts, build_validator
from .rewinding import note_save
from .run_folder import checkpoint_store, open_log
from .session import Session, connect

log = logging.getLogger(__name__)


def train(recipe: Recipe, user: UserParts) -> tuple[TrainState, list[Record]]:
    """Runs the recipe until it ends or pauses. Every rank must call this.

    Returns the run's state, and the latest record of each set and group.
    """
    recipe.check_for_training(own_loader=user.train_loader is not None)
    run_dir, training = recipe.run_dir, not recipe.validation.skip_train
    assert run_dir is not None
    with ExitStack() as stack:
        session = connect(recipe, stack)
        world = session.world
        world.from_first(lambda: stack.enter_context(lock_run(run_dir)))
        status = stack.enter_context(StatusWriter(run_dir, world.rank))
        world.from_first(lambda: check_dashboards(recipe.logging))
        store = stack.enter_context(checkpoint_store(recipe, run_dir, world))
        start = _starting_point(recipe, store, world)
        if start.branches and (parent := start.run_dir):
            world.from_first(lambda: inherit_batch_sizes(parent, run_dir))
        parts = build_parts(recipe, user, session, start, training=training, run_dir=run_dir)

        # The log and recipe.yaml are changed only here, after the recipe has passed its checks.
        state = start.state
        saved = state.model_copy(deep=True) if start.resume and not start.branches else None
        with world.together("writing the run's folder"):
            run_log = open_log(run_dir, parts, start, stack) if world.rank == 0 else None
            _begin_status(status, parts, state)
        if start.weights:
            start.weights.release()  # if it is a live run's, that may prune it now
        stack.push(status)  # again, to record a failure before waiting for the dashboards
        journal = Journal(session.console, run_log, status)
        validator = build_validator(parts, run_dir=run_dir)
        if start.resume and (not training or parts.stop.ended(state)):
            journal.show_recorded(world.from_first(lambda: records_at(run_dir, state.step)), state)

        if user.model is not None and world.size > 1:
            stack.enter_context(refusing_gradients(user.model))
        with parts.stop.on_signals():
            if training:
                loop = _loop(parts, state, session, validator, journal, store, saved)
                if parts.baseline.lineage.branches or start.branches:
                    _own_the_branch(loop.saver, state, run_dir, world)
                loop.run()
            else:
                journal.write(validator.round(state, validator.sets))
                journal.write(validator.test(state))
            world.from_first(journal.make_durable)
            world.from_first(lambda: _report(run_dir))
            if cause := parts.stop.paused_for:
                status.end("paused", f"stopped for {cause}")
            else:
                reason = parts.stop.why_finished(state) if training else "validation.skip_train"
                status.end("finished", reason)
    return state, journal.results


def _report(run_dir: Path) -> None:
    try:
        log.info("Report: %s", write_report([run_dir]))
    except RunError as error:  # a resume reads only the end of the log, so damage may show here
        log.warning("No report was written: %s. Then run `heldout report %s`", error, run_dir)
        return
    if metrics_path(run_dir).stat().st_size > LONG_LOG:
        log.info("The log is long, so the report's curves show a selection of its records")


def _begin_status(status: StatusWriter, parts: Parts, state: TrainState) -> None:
    recipe = parts.job.recipe
    budgets = {entry.name: entry.budget for entry in parts.sets if entry.measure}
    scored, deferred = [*budgets, *parts.decisions.members], recipe.validation.deferred
    budgets |= {name: recipe.validation.declared[name].max_regression for name in deferred}
    status.begin(state, recipe.training.train_iters, scored, deferred, budgets)


def _starting_point(recipe: Recipe, store: CheckpointStore, world: World) -> StartingPoint:
    if newest := store.newest():
        return StartingPoint.resuming(newest)
    return StartingPoint.of_new_run(recipe, world.host)


def _own_the_branch(saver: Saver, state: TrainState, run_dir: Path, world: World) -> None:
    """Gives a branch its own copy of the checkpoints that it needs, so that the parent can go."""
    saver.save(state)
    saver.store.wait()
    with world.together("copying the best checkpoint"):
        has_best = world.rank > 0 or inherit_best(run_dir, state)
    if not all(world.gather(has_best)):
        state.best = None


def _loop(
    parts: Parts,
    state: TrainState,
    session: Session,
    validator: Validator,
    journal: Journal,
    store: CheckpointStore,
    saved: TrainState | None,
) -> Loop:
    job, engine, world = parts.job, parts.engine, session.world
    recipe, model_spec, backoff = job.recipe, job.model_spec, parts.train_backoff
    assert backoff is not None and recipe.run_dir is not None
    config, plan = recipe.training, backoff.plan

    stream: Stream
    if job.blending:
        stream = FileStream(job.blending, state, plan, engine.mesh.replica)
    else:
        assert parts.loaders.train is not None
        repeat = config.train_iters is not None
        stream = LoaderStream(parts.loaders.train, plan.global_batch_size, recipe.seed, repeat)
    meter = Meter(
        job.flops_per_token(engine.model.size, engine.model.frozen_size),
        sum(world.gather(world.device.peak_flops(job.execution(world.device.defaults).dtype))),
    )
    sizes = {"global_batch_size": plan.global_batch_size, "train_iters": config.train_iters}
    precedent = job.precedent.record() | parts.baseline.lineage.baseline_record()
    description = RunDescription(
        job.written.to_yaml(),
        {"identity": job.identity(), **sizes, **precedent},
        model_spec.config,
        model_spec.saved().model_copy(update={"generation": job.generation}),
        model_spec.tokenizer,
    )
    log.info("%s on %s; %s", job.layout.describe(), world.device.name, plan.describe())
    session.console.start_training(state.step, config.train_iters)
    return Loop(
        state,
        engine,
        Stepper(config, engine, stream, backoff, meter, recipe.seed),
        validator,
        Saver(
            recipe.checkpoint,
            store,
            engine,
            description,
            parts.loaders.state,
            journal,
            partial(note_save, recipe.run_dir),
            saved,
        ),
        parts.stop,
        meter,
        Profiler(config.profile, recipe.run_dir / "profile" / f"rank-{world.rank}.json"),
        journal.write,
    )
