"""Scores a run from outside the trainer, once or for as long as it runs: `heldout score`."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from pathlib import Path

from ...checkpointing.checkpoint import Checkpoint, open_checkpoint
from ...checkpointing.lock import lock_scoring
from ..devices import release_memory
from ..errors import RunError, listed
from ..model.saved import is_own_module
from ..recipe.of_run import stored_recipe
from ..recipe.recipe import Recipe
from ..saving.config import CheckpointConfig
from ..state import TrainState
from ..tracking import following
from ..tracking.lineage import Lineage
from ..tracking.record import Record
from ..tracking.scores import scores_folder
from ..training.stopping import Interruptions
from .compilation import settle_compilation
from .guards import check_same_scoring, check_score_overrides
from .job import Job, StartingPoint, UserParts
from .kept_checkpoints import KeptCheckpoints
from .origins import lineage_of
from .planning import plan_job
from .run_scorer import RunScorer
from .score_book import ScoreBook, origins_of
from .score_outputs import publish
from .session import Session, connect

log = logging.getLogger(__name__)


def score_run(
    run_dir: Path,
    load_recipe: Callable[[], Recipe],
    user: UserParts,
    on_records: Callable[[Sequence[Record]], None],
    *,
    follow: bool,
    stderr: bool = False,
) -> None:
    """Passes each batch of new records to `on_records`. Every rank must call this.

    `load_recipe` is called again whenever there is a new checkpoint, as a resume may edit it.
    """
    recipe, made = load_recipe(), 0
    with ExitStack() as stack:
        session = connect(recipe, stack, stderr=stderr)
        world = session.world
        world.from_first(lambda: stack.enter_context(lock_scoring(scores_folder(run_dir))))
        stop = Interruptions(world)
        kept, watcher = KeptCheckpoints(run_dir), following.RunWatcher(run_dir, follow=follow)
        if world.rank == 0:
            stack.callback(kept.release_and_prune)

        def emit(records: Sequence[Record]) -> None:
            nonlocal made
            made += len(records)
            on_records(records)

        scorer, built_for, seen, is_over = None, None, None, False
        newest_step: int | None = None
        with stop.on_signals():
            while not (is_over or stop.interrupted()):
                # The status is read first, so that a finished run's last checkpoint is listed.
                (finished, is_over), saves = world.from_first(
                    lambda: (watcher.look(), kept.saves())
                )
                if saves and (finished, saves) != seen:
                    seen, checkpoints = (finished, saves), world.from_first(kept.hold)
                    recipe, lineage = world.from_first(lambda: (load_recipe(), lineage_of(run_dir)))
                    if scorer is None or built_for != (recipe, origins_of(lineage)):
                        scorer, built_for = None, (recipe, origins_of(lineage))
                        release_memory()  # of any model that was built for an earlier recipe
                        job, book, newest = _plan(run_dir, recipe, lineage, user, session)
                        scorer = RunScorer(job, user, session, book, stop.interrupted, emit, newest)
                    _warn_of_missed(recipe.checkpoint, newest_step, checkpoints)
                    newest_step = max(checkpoints, default=newest_step)
                    scorer.catch_up(checkpoints, finished, kept.release)
                elif not is_over:
                    time.sleep(following.POLL_SECONDS)
        world.from_first(lambda: following.require_run(run_dir, follow=False))  # it may have moved
        if stop.paused_for:
            log.info("Stopping for %s. The same command scores the rest.", stop.paused_for)
        elif scorer is None:
            raise RunError(f"{run_dir} has no checkpoint to score")
        elif not made:
            log.info("Every kept checkpoint of %s has its scores already.", run_dir)
        with world.together("writing the report and the dashboards"):
            if world.rank == 0 and not stop.paused_for:
                publish(run_dir, recipe.logging)


def _plan(
    run_dir: Path, recipe: Recipe, lineage: Lineage, user: UserParts, session: Session
) -> tuple[Job, ScoreBook, Checkpoint]:
    """Checks the recipe against the run, and tokenises the sets."""
    world = session.world
    stored = world.from_first(lambda: stored_recipe(run_dir))
    check_score_overrides(recipe, stored)
    newest = open_checkpoint(run_dir, world.host)
    if user.model is None and is_own_module(newest.path):
        raise RunError(f"{run_dir} trained your own module; score it with Trainer(...).score()")
    start = StartingPoint(TrainState(), newest, is_new_run=False, run_dir=run_dir)

    def plan() -> Job:
        job = plan_job(recipe, world.size, user, training=False, start=start)
        check_same_scoring(newest, job)
        job.model_spec.check_weights()
        return job

    job = world.first_then_others("preparing the data and the model's files", plan)
    job = settle_compilation(job, world)
    world.agree("the validation sets", {s.name: s.fingerprint for s in job.fixed_sets})
    newest.release()  # `KeptCheckpoints` holds those that have work to be done
    return job, ScoreBook(run_dir, job, lineage, stored), newest


def _warn_of_missed(config: CheckpointConfig, after: int | None, found: Collection[int]) -> None:
    """Names the checkpoints that were saved after step `after`, and pruned before being found."""
    if after is None or not (found and (every := config.save_interval)):
        return
    saved = range(after + every - after % every, max(found), every)
    if missed := [str(step) for step in saved if step not in found]:
        log.warning(
            "These steps were pruned before the scorer reached them: %s. To miss none, give it "
            "more devices or raise checkpoint.keep_last",
            listed(missed),
        )
