"""Scores two models on the same sets, one after the other, for `heldout compare`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...data.rows.packing import ValidationRows
from ..devices import release_memory
from ..errors import RunError
from ..parallel.world import World
from ..recipe.of_comparison import ComparisonRequest
from ..validation.comparison import ComparedSet, PairedSet, SkippedSet, compare_scores
from ..validation.config import SetOptions
from ..validation.evaluator import FixedSet, Score
from ..validation.schedule import Schedule
from ..validation.sets import FileSet, check_distinct
from .compared_models import ComparedModel, check_loading, open_models
from .compared_sets import open_sets
from .compared_tasks import open_tasks
from .job import UserParts
from .session import Session
from .weight_scorer import WeightScorer

log = logging.getLogger(__name__)


def compare_models(
    request: ComparisonRequest, session: Session
) -> tuple[tuple[str, str], list[ComparedSet]]:
    """Returns the models' titles, and on rank 0 their comparison. Every rank must call this."""
    world = session.world
    _warn_of_settings(request)
    with _each_warning_once():
        models = open_models(request, world)
        sets = world.first_then_others("preparing the sets", lambda: open_sets(request, models))
        tasks = world.first_then_others("preparing the tasks", lambda: open_tasks(request, models))
        paired = _paired(sets, has_tasks=bool(tasks))
        check_distinct(entry.name for entry in (*sets, *tasks))
        sides: list[list[FixedSet]] = [
            [*_file_sets(paired, side, model), *(task.sets[side] for task in tasks)]
            for side, model in enumerate(models)
        ]
    for model, own_sets in zip(models, sides, strict=True):
        _agree(model, own_sets, world)
    execution = models[0].job.execution(world.device.defaults)
    for limitation in world.device.limitations(execution.dtype, execution.compile):
        log.warning(limitation)
    check_loading(models[1], world)  # now, and not after the wait for A's scores
    a, b = (_score(*each, session) for each in zip(models, sides, strict=True))
    titles = models[0].title, models[1].title
    return titles, compare_scores([*sets, *tasks], a, b) if world.rank == 0 else []


def _warn_of_settings(request: ComparisonRequest) -> None:
    seq_len, validation = request.settings.data.seq_len, request.settings.validation
    lengths = [model.run.data.seq_len for model in request.models if model.run]
    if len(set(lengths)) > 1:
        log.warning("The runs have seq_len %d and %d; both are scored at %d", *lengths, seq_len)
    if any(validation.iters_of(options) for options in (SetOptions(), *validation.sets.values())):
        log.warning("eval_iters is ignored, because a comparison scores each set whole")


def _paired(sets: Sequence[PairedSet | SkippedSet], *, has_tasks: bool) -> list[PairedSet]:
    """Returns the sets that can be compared, and warns of the others."""
    paired = [entry for entry in sets if isinstance(entry, PairedSet)]
    skipped = [
        f"{entry.name} cannot be compared, because {entry.reason}"
        for entry in sets
        if isinstance(entry, SkippedSet)
    ]
    if not (paired or has_tasks):
        raise RunError("\n".join(skipped))
    for message in skipped:
        log.warning(message)
    return paired


def _file_sets(paired: Sequence[PairedSet], side: int, model: ComparedModel) -> list[FileSet]:
    seq_len, pack = model.job.recipe.data.seq_len, model.job.model_spec.isolates_documents
    return [
        FileSet(
            entry.name,
            Schedule(),
            SetOptions(),
            entry.corpora[side].fingerprint[:16],
            ValidationRows(entry.corpora[side], seq_len, pack=pack),
        )
        for entry in paired
    ]


def _agree(model: ComparedModel, sets: Sequence[FixedSet], world: World) -> None:
    job = model.job
    settings = job.identity() | job.precedent.revisions.commits
    settings["weights"] = model.weights and model.weights.tensor_digest
    settings["how it is run"] = job.layout, job.eval_plan, job.execution(world.device.defaults)
    world.agree(f"model {model.named.letter}", {key: str(v) for key, v in settings.items()})
    world.agree("the sets", {entry.name: entry.fingerprint for entry in sets})


def _score(model: ComparedModel, sets: Sequence[FixedSet], session: Session) -> dict[str, Score]:
    log.info("Scoring %s: %s", model.named.letter, model.title)
    mesh = model.job.mesh(session.world)
    scorer = WeightScorer(model.job, mesh, session.console, sets, model.weights, UserParts())
    scores = scorer.score(sets)
    del scorer  # so that the two models are never in memory together
    release_memory()
    return scores


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Every file is read for both models, and most of what is said of it is the same for both."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(said)
        said.add(record.getMessage())
        return len(said) > before

    console = logging.getLogger("heldout").handlers[-1]
    console.addFilter(is_new)
    try:
        yield
    finally:
        console.removeFilter(is_new)
