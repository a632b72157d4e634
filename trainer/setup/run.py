"""Recipe in, working parts out. The only wiring."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from ...checkpointing.checkpoint import Checkpoint, open_checkpoint
from ...checkpointing.lock import lock_run
from ...checkpointing.store import CheckpointStore
from ..engine.backoff import Backoff
from ..engine.engine import Engine
from ..engine.search import policy_of
from ..errors import RunError
from ..loop import Loop
from ..model.export import MODEL_FOLDER
from ..parallel.blocks import Execution
from ..parallel.copying import refusing_gradients
from ..parallel.joining import join
from ..parallel.mesh import Mesh
from ..parallel.world import World
from ..recipe.recipe import Recipe
from ..saving.saver import Description, Saver
from ..state import TrainState
from ..tracking.console import Console, show_warnings
from ..tracking.journal import Journal
from ..tracking.log import check_dashboards
from ..tracking.record import Record, read_records
from ..training.meter import Meter
from ..training.profiling import Profiler
from ..training.step import Stepper
from ..training.stopping import Stop
from ..training.streams import FileStream, LoaderStream, Stream
from ..validation.documents import DocumentStore
from ..validation.rounds import Validator
from ..validation.scoring import Scorer
from ..validation.sets import AnySet
from .engines import fit_micro_batches, start_engine
from .guards import check_resume, check_same_weights
from .job import Job, UserParts, plan_job
from .loaders import UserLoaders

log = logging.getLogger(__name__)

Outcome = tuple[TrainState, list[Record]]


@dataclass(frozen=True)
class Session:
    world: World
    console: Console
    started: float


@dataclass(frozen=True)
class Parts:
    """What training and scoring both need."""

    job: Job
    state: TrainState
    loaders: UserLoaders
    engine: Engine
    stop: Stop
    validator: Validator
    train_backoff: Backoff | None


def connect(recipe: Recipe, stack: ExitStack, *, stderr: bool = False) -> Session:
    """Joins the other ranks, and gives the console to the first."""
    started = time.monotonic()
    timeout = timedelta(minutes=recipe.parallelism.distributed_timeout_minutes)
    world = stack.enter_context(join(timeout))
    console = Console(enabled=world.rank == 0, stderr=stderr)
    stack.callback(console.close)
    stack.enter_context(show_warnings(console))
    return Session(world, console, started)


def evaluate(
    recipe: Recipe, user: UserParts, path: Path | None, *, stderr: bool = False
) -> Outcome:
    """Scores a checkpoint, or else the model as it is given. Writes nothing."""
    if not (
        recipe.validation.sets or recipe.validation.test or user.validation_loaders is not None
    ):
        raise RunError("validation.sets: name at least one set to score")
    with ExitStack() as stack:
        session = connect(recipe, stack, stderr=stderr)
        weights = open_checkpoint(path, session.world.host) if path else None
        parts = _assemble(
            recipe, user, session, weights, training=False, resume=False, run_dir=None
        )
        state, validator, journal = parts.state, parts.validator, Journal(session.console)
        source = weights.path if weights else recipe.model.from_pretrained
        log.info("Scoring %s", source or "the model's first weights")
        if weights:
            saved = TrainState.from_json(weights.state)
            state.step, state.consumed_train_samples = saved.step, saved.consumed_train_samples
            validator.read_baseline(DocumentStore(weights.path.parent.parent))
        journal.write(validator.round(state, validator.sets))
        journal.write(validator.test(state))
    return state, journal.results


def train(recipe: Recipe, user: UserParts) -> Outcome:
    recipe.check_for_training(own_loader=user.train_loader is not None)
    run_dir, training = recipe.run_dir, not recipe.validation.skip_train
    assert run_dir is not None
    with ExitStack() as stack:
        session = connect(recipe, stack)
        world, journal = session.world, Journal(session.console)
        world.from_first(lambda: stack.enter_context(lock_run(run_dir)))
        world.from_first(lambda: check_dashboards(recipe.logging))
        store = stack.enter_context(_store(recipe, run_dir, world))
        resumed, start = store.newest(), recipe.checkpoint.finetune_from
        weights = resumed or (open_checkpoint(start, world.host) if start else None)
        parts = _assemble(recipe, user, session, weights, training, resumed is not None, run_dir)

        state, validator = parts.state, parts.validator
        saved = state.model_copy(deep=True) if resumed else None
        world.from_first(lambda: journal.open(run_dir, recipe, saved, parts.job.file_sets, stack))
        validator.documents = DocumentStore(run_dir)
        validator.read_baseline(validator.documents)
        expected = recipe.validation.eval_at_step_zero and validator.sets and state.step
        if expected and world.rank == 0 and not validator.baseline:
            log.warning("%s has no step-zero scores, so no set has a baseline", run_dir)
        if resumed and (not training or parts.stop.ended(state)):
            journal.recall(world.from_first(lambda: read_records(run_dir)), state)
        if user.model is not None and world.size > 1:
            stack.enter_context(refusing_gradients(user.model))
        with parts.stop.on_signals():
            if training:
                _loop(parts, session, journal, store, saved).run()
            else:
                journal.write(validator.round(state, validator.sets))
                journal.write(validator.test(state))
            world.from_first(lambda: journal.report(run_dir))
    return state, journal.results


def _assemble(
    recipe: Recipe,
    user: UserParts,
    session: Session,
    weights: Checkpoint | None,
    training: bool,
    resume: bool,
    run_dir: Path | None,
) -> Parts:
    """Whatever can be refused is refused in the first half, before a model is built."""
    world, state = session.world, TrainState()
    saved_model = weights.path / MODEL_FOLDER if weights else None

    def plan() -> Job:
        job = plan_job(recipe, world.size, user, training=training, saved_model=saved_model)
        if weights is None:
            job.model_spec.check_weights()
        return job

    with world.together():
        policy = user.backoff_policy or policy_of(recipe.training)
    job = world.first_then_others("preparing the data and the model's files", plan)
    with world.together():
        if weights and resume:
            state = TrainState.from_json(weights.state)
            check_resume(weights, job.identity(), recipe.resolved(), job.train_plan)
        elif weights:
            check_same_weights(weights, job.identity())
    execution = job.execution(world.device.defaults)
    world.agree("the run", _shared_settings(job, execution))
    for limitation in world.device.limitations(execution.dtype, execution.compile):
        log.warning(limitation)
    mesh = Mesh(world, job.layout)
    with world.together("making its loaders"):
        loaders = UserLoaders(mesh, job, user)
    sets: list[AnySet] = [*job.sets, *loaders.sets]
    fingerprints = {entry.name: entry.fingerprint for entry in sets}
    test = {"validation.test": job.test_set.fingerprint} if job.test_set else {}
    world.agree("the validation sets", fingerprints | test)
    world.agree("when the sets are scored", {entry.name: entry.schedule for entry in sets})
    decisions = job.decisions(sets, watching=run_dir is not None)
    decisions.forget_changed(state, state.match_sets(fingerprints, warn=resume))
    if weights and resume:
        loaders.restore(weights)
        log.info("Resuming from %s", weights.path)

    eval_plan = job.eval_plan if loaders.sets else job.eval_plan_for_files()
    memory = run_dir / "memory" if run_dir else None
    train_backoff, eval_backoff = fit_micro_batches(job, world, eval_plan, policy, memory)
    engine = start_engine(job, mesh, user.model, initialize=weights is None)
    if weights:
        weights.load(engine.tensors() if resume else engine.weights(), world.host)
    stop = Stop(recipe.training, decisions, world, state.step, session.started)
    scorer = Scorer(engine, eval_backoff, session.console, stop.interrupted, user.model is None)
    validator = Validator(recipe.validation, sets, job.test_set, scorer, decisions, world, run_dir)
    return Parts(job, state, loaders, engine, stop, validator, train_backoff)


def _shared_settings(job: Job, execution: Execution) -> dict[str, str]:
    """What would hang or skew a job if ranks differed on it. Paths of data may differ by node."""
    recipe, settings = job.recipe.resolved(), job.identity()
    for section in ("training", "optimizer", "validation", "parallelism", "checkpoint"):
        settings |= {f"{section}.{key}": value for key, value in recipe[section].items()}
    # As resolved, because `auto` means different things on different cards.
    settings |= {"training.precision": execution.dtype, "training.compile": execution.compile}
    for key in ("sets", "validation_set_names", "test"):  # compared by content, later
        settings.pop(f"validation.{key}", None)
    return {key: str(value) for key, value in settings.items()}


@contextmanager
def _store(recipe: Recipe, run_dir: Path, world: World) -> Iterator[CheckpointStore]:
    config, defaults = recipe.checkpoint, world.device.defaults
    store = CheckpointStore(
        run_dir / "checkpoints",
        world.new_host_group(),  # its own, because a background save uses it
        keep_last=config.keep_last,
        background=defaults.async_save if config.async_save == "auto" else config.async_save,
        device=world.device,
    )
    try:
        yield store
    except BaseException as error:
        # A save must not outlive the lock. But any other error may mean that a rank is gone.
        if world.size == 1 or isinstance(error, RunError):
            store.settle()
        raise


def _loop(
    parts: Parts,
    session: Session,
    journal: Journal,
    store: CheckpointStore,
    saved: TrainState | None,
) -> Loop:
    job, state, engine, world = parts.job, parts.state, parts.engine, session.world
    recipe, model_spec, backoff = job.recipe, job.model_spec, parts.train_backoff
    assert backoff is not None and recipe.run_dir is not None
    config, plan = recipe.training, backoff.plan

    stream: Stream
    if job.train_rows:
        stream = FileStream(job.train_rows, state.consumed_train_samples, plan, engine.mesh.replica)
    else:
        assert parts.loaders.train is not None
        repeat = config.train_iters is not None
        stream = LoaderStream(parts.loaders.train, plan.global_batch_size, recipe.seed, repeat)
    arch = model_spec.arch
    meter = Meter(
        arch.flops_per_token(recipe.data.seq_len) if arch else 6 * engine.model.size,
        sum(world.gather(world.device.peak_flops(job.execution(world.device.defaults).dtype))),
    )
    description = Description(
        recipe.to_yaml(),
        job.identity(),
        plan.global_batch_size,
        model_spec.config,
        model_spec.tokenizer,
    )
    log.info("%s on %s; %s", job.layout.describe(), world.device.name, plan.describe())
    session.console.start_training(state.step, config.train_iters)
    return Loop(
        state,
        engine,
        Stepper(config, engine, stream, backoff, meter, recipe.seed),
        parts.validator,
        Saver(
            recipe.checkpoint,
            store,
            engine,
            description,
            parts.loaders.state,
            journal.make_durable,
            saved,
        ),
        parts.stop,
        meter,
        Profiler(config.profile, recipe.run_dir / "profile" / f"rank-{world.rank}.json"),
        journal.write,
    )
