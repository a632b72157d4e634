"""Resolves a recipe into a `Job` for a given number of ranks, before any model is built.

Planning needs no process group, so `heldout check` can plan a job of any size in one process.
"""

import logging

from ...checkpointing.checkpoint import Checkpoint
from ...data.config import Source
from ...data.holdout import hold_out
from ...data.rows.blend import TrainingRows
from ...data.tokens.corpus import Corpus
from ..devices.base import Defaults
from ..engine.batch_plan import BatchPlan, training_plan, validation_plan
from ..engine.engine import PACKED_PIPELINE
from ..errors import RunError
from ..model.from_recipe import ModelContext, from_recipe
from ..model.generation import after_training, warn_of_frozen_stops, warn_of_other_templates
from ..model.own_model import from_module
from ..model.saved import Generation
from ..model.spec import ModelSpec
from ..parallel.layout import Layout, choose_layout
from ..parallel.plan import ParallelPlan
from ..recipe.recipe import Recipe
from ..state import TrainState
from ..training.blending import Blending
from ..training.length import steps_of_run
from ..validation.sets import Opener, file_sets, held_out_set, open_test_set
from .deferred import announce_deferred
from .guards import check_same_run
from .job import Job, StartingPoint, UserParts, run_identity
from .prompted import prompted_sets
from .released import Precedent, recover_blend
from .sources import described, match_sources, split_anew

DEFAULT_EVAL_BATCH = 16

log = logging.getLogger(__name__)


def plan_job(
    recipe: Recipe,
    world_size: int,
    user: UserParts,
    *,
    training: bool,
    start: StartingPoint | None = None,
    with_deferred: bool = False,
    defaults: Defaults | None = None,
) -> Job:
    """Resolves `recipe` into a `Job` for `world_size` ranks, by default as a new run.

    The cheap checks come first. The corpora are opened last, because they may need tokenising. A
    job that trains opens no deferred set, unless it is planned `with_deferred`. The device's
    `defaults` serve only to say how a run of an earlier heldout differs from a new one.
    """
    data, validation = recipe.data, recipe.validation
    start = start or StartingPoint.of_new_run(recipe)
    precedent = start.precedent()
    model_spec = model_spec_of(recipe, user, start, precedent)
    precedent = precedent.settled_for(model_spec)
    if start.resume and start.weights:
        check_same_run(start.weights, run_identity(recipe, model_spec, trains=training))
    layout = choose_layout(recipe.parallelism, world_size, model_spec.divisibility)
    train_plan, eval_plan = _batch_plans(recipe, layout, training)
    pack, batch = bool(precedent.packs_sets), eval_plan.global_batch_size
    has_packed_rows = pack or (training and data.train and data.mask_documents)
    if has_packed_rows and layout.pp > 1 and not model_spec.isolates_documents:
        raise RunError(PACKED_PIPELINE)
    for note in model_spec.notes:
        log.info(note)

    def opener(source: Source, label: str) -> Corpus:
        if model_spec.tokenizer is None:
            raise RunError(f"{label} needs data.tokenizer")
        options = {"label": label, "cache_dir": data.cache_dir, "vocab_size": model_spec.vocab_size}
        return precedent.open_corpus(source, model_spec.tokenizer, **options)

    with_deferred |= not training
    sets = file_sets(validation, opener, data.seq_len, pack, batch, with_deferred=with_deferred)
    test = validation.test
    test_set = open_test_set(test, opener, data.seq_len, pack) if test else None
    whole = _training_corpora(recipe, opener, training)
    corpora, held_out = _split(recipe, whole)
    corpora = corpora if training else {}
    sets[:0] = [held_out_set(validation, *part, data.seq_len, pack, batch) for part in held_out]
    scored = [entry.rows.corpus for entry in (*sets, test_set) if entry]
    _check_images([*corpora.values(), *scored], model_spec, layout)

    blending = _blending(recipe, corpora, whole, start) if corpora else None
    in_steps, train_rows = recipe, None
    if train_plan:
        size = train_plan.global_batch_size
        train_rows = blending.planned(start.state, size) if blending else None
        steps = steps_of_run(recipe.training, train_rows, data.seq_len, size, start.state)
        in_steps = recipe.in_steps(steps)
        for warning in in_steps.idle_training_options():
            log.warning(warning)
        if validation.deferred and not with_deferred:
            announce_deferred(recipe, user)
    generation = None
    if train_plan or start.weights:
        generation = _generation(model_spec, list(corpora.values()), scored, start.is_new_run)
    prompted = prompted_sets(
        recipe, model_spec, generation, precedent.revisions, with_deferred=with_deferred
    )
    job = Job(
        *(in_steps, recipe, precedent, model_spec, layout, train_plan, eval_plan),
        *(corpora, blending, train_rows, [*sets, *prompted], test_set, generation),
    )
    repays = bool(defaults and not start.is_new_run and job.repays_compiling(defaults))
    precedent.warn_of_differences(model_spec, data.seq_len, repays)
    return job


def prepare_training(recipe: Recipe, whole: dict[str, Corpus]) -> None:
    """Caches what takes a pass over the training sources: holdouts, fingerprints and row counts."""
    corpora, _ = _split(recipe, whole)
    _blending(recipe, corpora, whole, StartingPoint(TrainState(), None))


def model_spec_of(
    recipe: Recipe,
    user: UserParts,
    start: StartingPoint | None = None,
    precedent: Precedent | None = None,
) -> ModelSpec:
    data, section = recipe.data, recipe.model
    start = start or StartingPoint.of_new_run(recipe)
    precedent = precedent or start.precedent()
    if user.model is not None:
        tokenizer = data.tokenizer and precedent.revisions.model(data.tokenizer)
        return from_module(user.model, user.plan or ParallelPlan(), section, tokenizer, recipe.seed)
    if user.plan is not None:
        raise RunError("a plan is for your own model; give Trainer both, or neither")
    context = ModelContext(
        tokenizer=data.tokenizer,
        seq_len=data.seq_len,
        seed=recipe.seed,
        cache_dir=data.cache_dir,
        revisions=precedent.revisions,
        checkpoint=start.weights,
        finetune_from=recipe.checkpoint.finetune_from,
        is_new_run=start.is_new_run,
        rules=precedent.model_rules,
        image_processor=data.image_processor,
    )
    return from_recipe(section, context)


def _check_images(corpora: list[Corpus], model: ModelSpec, layout: Layout) -> None:
    for corpus in corpora:
        if corpus.has_images and not model.sees_images:
            raise RunError(f"{corpus.label} has images, but the model has no vision tower")
        if corpus.has_images and layout.cp > 1:
            raise RunError(
                f"parallelism: cp {layout.cp} is not possible: {corpus.label} has images, and the "
                "vision tower's layers cannot be split"
            )


def _training_corpora(recipe: Recipe, opener: Opener, training: bool) -> dict[str, Corpus]:
    return {
        name: opener(source, recipe.training_key(name))
        for name, source in (recipe.data.train or {}).items()
        if training or source.holdout
    }


def _split(
    recipe: Recipe, whole: dict[str, Corpus]
) -> tuple[dict[str, Corpus], list[tuple[str, Corpus]]]:
    """Returns the documents to train on by source, and each held-out part with its set's name."""
    amounts = {name: s.holdout for name, s in (recipe.data.train or {}).items() if s.holdout}
    corpora, held_out = hold_out(whole, amounts, recipe.seed)
    return corpora, [(recipe.held_out()[source], corpus) for source, corpus in held_out.items()]


def _blending(
    recipe: Recipe, corpora: dict[str, Corpus], whole: dict[str, Corpus], start: StartingPoint
) -> Blending:
    """Also brings `start.state` up to date with the sources that were added or renamed."""
    data, state, sources = recipe.data, start.state, described(corpora, whole)
    if start.resume and start.weights and not state.sources:
        recover_blend(start.weights, corpora, sources, state)
    if start.weights and not start.resume and recipe.held_out():
        _warn_of_another_split(recipe, corpora, whole, start.weights)
    match_sources(state, sources, whole)
    rows = TrainingRows(
        corpora,
        {},
        seq_len=data.seq_len,
        seed=recipe.seed,
        mask_documents=data.mask_documents,
        first_names={name: source.first_name for name, source in state.sources.items()},
    )
    return Blending(data.train or {}, rows)


def _warn_of_another_split(
    recipe: Recipe, corpora: dict[str, Corpus], whole: dict[str, Corpus], first_stage: Checkpoint
) -> None:
    as_then, held_out = Precedent.of(first_stage).as_in_the_run, recipe.held_out()
    sources = described(*({name: as_then(c[name]) for name in held_out} for c in (corpora, whole)))
    for name in split_anew(sources, TrainState.from_json(first_stage.state, first_stage.path)):
        log.warning(
            "%s may hold documents that %s was trained on, as that run split the same files "
            "differently; use its holdout and seed",
            *(held_out[name], first_stage.path),
        )


def _generation(
    model: ModelSpec, corpora: list[Corpus], scored: list[Corpus], is_new_run: bool
) -> Generation | None:
    if not (model.tokenizer and (before := model.generation())):
        return None
    trained = after_training(before, model.tokenizer, corpora)
    warn_of_frozen_stops(model, before, corpora)
    warn_of_other_templates(trained, [*corpora, *scored])
    if is_new_run and before.chat_template not in (None, trained.chat_template):
        log.warning("This run trains another chat template than its checkpoint was trained on")
    return trained


def _batch_plans(
    recipe: Recipe, layout: Layout, training: bool
) -> tuple[BatchPlan | None, BatchPlan]:
    config, validation = recipe.training, recipe.validation
    train = None
    if training or config.sized:
        train = training_plan(config, layout)
    evaluation = validation_plan(
        validation.eval_global_batch_size
        or (train.global_batch_size if train else DEFAULT_EVAL_BATCH),
        validation.eval_micro_batch_size,
        validation.eval_per_device_batch_size,
        layout,
    )
    train = train if training else None
    for name, plan in (("training", train), ("validation", evaluation)):
        if plan and plan.idle_replicas:
            log.warning(
                "%d of %d replicas are idle in each %s pass. A replica runs whole samples, so "
                "this saves no memory; parallelism.tp, cp or pp would",
                *(plan.idle_replicas, plan.replicas, name),
            )
    return train, evaluation
