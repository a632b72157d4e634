"""Finds the per-document scores that a job measures its changes from.

They are the scores of its *origin*: the run's own step 0, or what `validation.baseline_from` names.
Stored scores are used where there are any. Any other set is scored on the origin's weights, before
the run's own model takes up the memory.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import USER_ERRORS, RunError
from ..parallel.world import World
from ..tracking.lineage import Lineage, Origin
from ..validation.documents import DocumentStore, ScoredSet
from ..validation.sets import AnySet, FileSet
from .job import Job, StartingPoint
from .origins import lineage_of, origin_named, origin_of_new_run, runs_of

ScoreOrigin = Callable[[Origin, Sequence[AnySet]], tuple[Origin, dict[str, ScoredSet]]]

log = logging.getLogger(__name__)


class WeightsGone(RunError):
    """The origin's weights cannot be had."""


@dataclass(frozen=True)
class Baseline:
    lineage: Lineage
    scores: dict[str, ScoredSet]  # by set; only rank 0 has them
    to_store: list[ScoredSet]  # all that the run's own round at step 0 does not hold
    moved: bool  # whether the run's changes were measured from another origin until now

    def store(self, run_dir: Path) -> None:
        documents = DocumentStore(run_dir)
        if self.moved:  # first, so that no crash leaves one origin with another's scores
            documents.replace_baseline([])
        self.lineage.write(run_dir)
        documents.replace_baseline(self.to_store)


def find_baseline(
    job: Job,
    start: StartingPoint,
    sets: Sequence[AnySet],
    new_sets: set[str],
    world: World,
    score: ScoreOrigin,
) -> Baseline:
    """`new_sets` were added or changed since the checkpoint. Every rank must call this."""
    home, config = start.run_dir, job.recipe.validation
    lineage, moved = world.from_first(lambda: _lineage(job, start))
    origin = lineage.baseline or (lineage.start or Origin(model=None)).also_of(home)
    scores: dict[str, ScoredSet] = {}
    stored: list[ScoredSet] = []

    def lacking() -> list[str]:
        own = DocumentStore(home).read("validation", 0) if home and not lineage.baseline else {}
        stored.extend(
            DocumentStore(home).read("baseline", 0).values() if home and not moved else ()
        )
        scores.update(_matched(sets, [*stored, *own.values()]))
        missing = [entry for entry in sets if entry.name not in scores]
        for folder in runs_of(origin) if missing and lineage.baseline else ():
            borrowed = _matched(missing, DocumentStore(folder).read("validation", 0).values())
            scores.update(borrowed)
        is_late = job.train_plan and start.state.step and config.eval_at_step_zero
        # A set that had its round at step 0 and has no scores had no whole document in its window.
        return [
            entry.name
            for entry in sets
            if entry.name not in scores
            and (lineage.baseline or (is_late and (entry.name in new_sets or not own)))
        ]

    names = set(world.from_first(lacking))
    late: dict[str, ScoredSet] = {}
    if wanted := [entry for entry in sets if entry.name in names]:
        try:
            with _naming_the_key(lineage):
                pinned, late = score(origin, wanted)
            lineage.baseline = lineage.baseline and pinned
        except WeightsGone as error:
            _say_gone(error, wanted, lineage)
    scores |= late
    to_store = {s.name: s for s in stored} | (scores if lineage.baseline else late)
    return Baseline(lineage, scores, list(to_store.values()), moved)


def check_scoring(origin: Origin, job: Job) -> None:
    """Raises if the origin's scores are of other tokens or other windows than the job's."""
    identity = job.identity()
    for key, value in origin.scoring.items():
        if value != identity[key]:
            raise RunError(
                f"it has another {key} ({value}, and this run has {identity[key]}), so its losses "
                "cannot be paired with this run's; use the same, or remove baseline_from"
            )


def _lineage(job: Job, start: StartingPoint) -> tuple[Lineage, bool]:
    """Returns the job's lineage, and whether that changes the origin of a run under way."""
    recipe, home = job.recipe, start.run_dir
    lineage = lineage_of(home) if home else Lineage()
    if start.is_new_run and not home:
        run = {"identity": job.identity(), **job.precedent.record()}
        lineage.start = origin_of_new_run(recipe, run, start.weights)
    if start.branches:
        lineage = lineage.branched(start.state.step, home)
    given, before = recipe.validation.baseline_from, lineage.baseline
    own = recipe.run_dir if job.train_plan else home
    own_step_zero = given and own and Path(given).expanduser().resolve() == own.resolve()
    inherits = lineage.branches or not job.train_plan
    if own_step_zero or not (given or inherits):
        lineage.baseline_from = lineage.baseline = None
    elif given and given != lineage.baseline_from:
        lineage.baseline_from = given
        with _naming_the_key(lineage):
            lineage.baseline = origin_named(given)
            check_scoring(lineage.baseline, job)
    now = lineage.baseline
    return lineage, bool(home) and not (
        now.is_same_model(before) if now and before else now is before
    )


def _matched(sets: Sequence[AnySet], stored: Iterable[ScoredSet]) -> dict[str, ScoredSet]:
    """Returns the stored scores of each set, under its present name.

    A set from files is known by its content, so it may have been renamed. A loader has only a name.
    """
    by_name = {(scored.name, scored.fingerprint): scored for scored in stored}
    by_content = {scored.fingerprint: scored for scored in by_name.values()}
    found = {
        entry.name: by_name.get((entry.name, entry.fingerprint))
        or (by_content.get(entry.fingerprint) if isinstance(entry, FileSet) else None)
        for entry in sets
    }
    return {name: replace(scored, name=name) for name, scored in found.items() if scored}


@contextmanager
def _naming_the_key(lineage: Lineage) -> Iterator[None]:
    try:
        yield
    except WeightsGone:
        raise
    except USER_ERRORS as error:
        given = lineage.baseline_from
        what = f"validation.baseline_from: {given}" if given else "scoring step 0"
        raise RunError(f"{what}: {error}") from None


def _say_gone(error: WeightsGone, sets: Sequence[AnySet], lineage: Lineage) -> None:
    """Warns that sets have no baseline, or raises if the run cannot do its job without one."""
    given, origin = lineage.baseline_from, lineage.baseline
    if origin and not (origin.runs or origin.scoring):  # a model that has never been read
        raise RunError(f"validation.baseline_from: {given} is no run or model to score: {error}")
    where = f"the origin ({given})" if given else "step 0"

    def problem(names: Sequence[str]) -> str:
        listed = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
        return f"{listed}: no baseline, as {where} has no scores, and its weights are gone: {error}"

    if needed := [
        entry.name
        for entry in sets
        if entry.options.protected_by or (given and entry.options.max_regression is not None)
    ]:
        raise RunError(
            f"{problem(needed)}. Restore them, give that model as validation.baseline_from, or "
            "remove max_regression"
        )
    log.warning(problem([entry.name for entry in sets]))
