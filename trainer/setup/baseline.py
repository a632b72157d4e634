"""Finds the per-document scores that a job measures its changes from.

They are the scores of its *origin*: the run's own step 0, or what `validation.baseline_from` names.
Stored scores are used where there are any. Any other set is scored on the origin's weights, before
the run's own model takes up the memory.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from ..errors import USER_ERRORS, RunError, listed
from ..parallel.world import World
from ..saving.saver import read_run
from ..tracking.lineage import Lineage, Origin
from ..tracking.record import read_lines
from ..tracking.set_aside import SetAside
from ..validation.documents import DocumentStore, ScoredSet, StoredScores
from ..validation.evaluator import AnySet, FixedSet, Score
from .job import Job, StartingPoint
from .origins import lineage_of, origin_named, origin_of_new_run, scorers_scores, stored_scores

ScoreOrigin = Callable[[Origin, Sequence[AnySet]], tuple[Origin, dict[str, Score]]]

log = logging.getLogger(__name__)


class WeightsGone(RunError):
    """The origin's weights cannot be had."""


@dataclass(frozen=True)
class Baseline:
    """The per-document scores that a job's changes are measured from, and their origin."""

    lineage: Lineage
    scores: dict[str, ScoredSet]  # by set; only rank 0 has them
    to_store: list[ScoredSet]  # all that the run's own round at step 0 does not hold
    moved: bool  # whether the job's checkpoint measured from another origin
    inherited: bool  # whether the folder's baseline is only a new branch's copy of its parent's

    def store(self, run_dir: Path) -> None:
        documents = DocumentStore(run_dir)
        aside = SetAside(run_dir, "The baseline has changed, so its earlier scores are")
        if self.inherited:
            documents.baseline_path().unlink(missing_ok=True)
        elif not Lineage.read(run_dir).origin.is_same_model(self.lineage.origin):
            aside.move([documents.baseline_path()])  # first, or a crash pairs it with a new origin
        elif earlier := _contents(documents.read("baseline", 0).values()):
            now = [*self.to_store, *documents.read("validation", 0).values()]
            if earlier - _contents(now):
                aside.copy(documents.baseline_path())
        self.lineage.write(run_dir)
        documents.replace_baseline(self.to_store)


def _contents(sets: Iterable[ScoredSet]) -> set[str]:
    return {scored.fingerprint for scored in sets}


def find_baseline(
    job: Job, start: StartingPoint, sets: Sequence[AnySet], world: World, score: ScoreOrigin
) -> Baseline:
    """Reads each set's baseline, and has `score` make any that is needed but not stored.

    Every rank must call this.
    """
    lineage, moved = world.from_first(lambda: _lineage(job, start))
    origin = lineage.origin.also_of(start.run_dir)
    stored: list[ScoredSet] = []
    own: dict[str, ScoredSet] = {}
    with world.together():
        if world.rank == 0:
            stored = stored_scores(origin)
            if start.run_dir and not lineage.baseline:
                own = DocumentStore(start.run_dir).read("validation", 0)
    scores, late = matched(sets, stored), dict[str, ScoredSet]()

    def lacking() -> set[str]:
        names = _to_score(job, start, lineage, sets, scores)
        # A trainer reads these only in place of scoring, as a scorer's sets may be very large.
        unmatched = names if job.train_plan else {entry.name for entry in sets} - scores.keys()
        if fixed := [s for s in sets if s.name in unmatched and isinstance(s, FixedSet)]:
            found = matched(fixed, scorers_scores(origin))
            scores.update({s.name: found[s.name] for s in fixed if is_whole(found.get(s.name), s)})
        return names - scores.keys()

    names = world.from_first(lacking)
    if wanted := [entry for entry in sets if entry.name in names]:
        try:
            with _naming_the_key(lineage):
                pinned, found = score(origin, wanted)
            scored = [s for s in wanted if s.name in found and found[s.name].targets]
            late = {s.name: s.stored(found[s.name]) for s in scored}
            if lineage.baseline:
                lineage.baseline = pinned.model_copy(update={"runs": lineage.baseline.runs})
        except WeightsGone as error:
            _say_gone(error, wanted, lineage)
    scores |= late
    # Scores of sets that the recipe no longer has are kept too, for a later stage.
    in_round = {(scored.name, scored.fingerprint) for scored in own.values()}
    known = {scored.name: scored for scored in stored} | scores
    to_store = [s for s in known.values() if (s.name, s.fingerprint) not in in_round]
    return Baseline(lineage, scores, to_store, moved, start.branches)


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
    """Returns the job's lineage, and whether its origin is another than its checkpoint's."""
    recipe, home = job.recipe, start.run_dir
    lineage = lineage_of(home) if home else Lineage()
    if start.is_new_run and not home:
        run = {"identity": job.identity(), **job.precedent.record()}
        lineage.start = origin_of_new_run(recipe, run, start.weights)
    if start.branches:
        lineage = lineage.branched(start.state.step, home)
    # The folder has the origin of the run's latest start, which may be later than the checkpoint.
    continued = start.weights if home or start.resume else None
    saved = lineage.with_baseline(read_run(continued) if continued else {})

    given = recipe.validation.baseline_from
    if given and job.train_plan and Path(given).resolve() == Path(recipe.run_dir or "").resolve():
        chosen = lineage.with_baseline({})
    elif not given:
        inherits = start.branches or lineage.branches or not job.train_plan
        chosen = saved if inherits else lineage.with_baseline({})
    elif given in (saved.baseline_from, lineage.baseline_from):
        chosen = saved if given == saved.baseline_from else lineage
    else:
        chosen = lineage.with_baseline({"baseline_from": given})
        with _naming_the_key(chosen):
            chosen.baseline = origin_named(given)
            check_scoring(chosen.baseline, job)
    return chosen, start.resume and not chosen.origin.is_same_model(saved.origin)


def matched(sets: Sequence[AnySet], stored: Iterable[ScoredSet]) -> dict[str, ScoredSet]:
    """Returns the stored scores of each set, under its present name."""
    known = StoredScores(stored)
    found = {entry.name: known.find(entry.name, entry.fingerprint) for entry in sets}
    return {name: replace(scored, name=name) for name, scored in found.items() if scored}


def is_whole(scored: ScoredSet | None, entry: FixedSet) -> bool:
    """Returns whether `scored` has every document of the set, and not a window of them."""
    return scored is not None and len(scored.scores) == entry.stored_documents


def _to_score(
    job: Job,
    start: StartingPoint,
    lineage: Lineage,
    sets: Sequence[AnySet],
    scores: dict[str, ScoredSet],
) -> set[str]:
    """Returns the sets that need a baseline, and that no round at step 0 will give one."""
    missed_it = job.train_plan and start.state.step and job.recipe.validation.eval_at_step_zero
    if not (lineage.baseline or missed_it):
        return set()
    # A window that holds no whole document leaves no scores, however often it is scored.
    lines = read_lines(start.run_dir) if start.run_dir else ()
    first = takewhile(lambda record: record["step"] == 0, (record for _, record in lines))
    futile = {r.get("fingerprint") for r in first if r.get("whole_documents") == 0}
    return {s.name for s in sets if s.name not in scores and s.fingerprint not in futile}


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
        cause = f"{where} has no scores, and its weights are gone: {error}"
        return f"{listed(names)}: no baseline, as {cause}"

    if needed := [
        entry.name for entry in sets if entry.protected_by or (given and entry.budget is not None)
    ]:
        raise RunError(
            f"{problem(needed)}. Restore them, give that model as validation.baseline_from, or "
            "remove max_regression"
        )
    log.warning(problem([entry.name for entry in sets]))
