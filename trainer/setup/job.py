"""Resolves a recipe into a `Job` for a given number of ranks, before any model is built.

Planning needs no process group, so `heldout check` can plan a job of any size in one process.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from ...checkpointing.checkpoint import Checkpoint, open_checkpoint
from ...data.config import Source
from ...data.holdout import hold_out
from ...data.rows.blend import TrainingRows
from ...data.rows.heaviest_batch import RowShapes
from ...data.tokens.corpus import Corpus
from ..devices.base import Defaults
from ..engine.batch_plan import BatchPlan, training_plan, validation_plan
from ..engine.engine import PACKED_PIPELINE
from ..engine.search import BackoffPolicy
from ..errors import RunError
from ..model.from_recipe import ModelContext, from_recipe
from ..model.generation import after_training, warn_of_other_templates
from ..model.own_model import from_module
from ..model.saved import Generation
from ..model.spec import ModelSpec
from ..parallel.blocks import Execution
from ..parallel.layout import Layout, choose_layout
from ..parallel.plan import ParallelPlan
from ..recipe.recipe import Recipe
from ..state import TrainState
from ..training.length import steps_of_run
from ..validation.decisions import Decisions
from ..validation.sets import AnySet, FileSet, Opener, file_sets, held_out_set, open_test_set
from .released import Precedent

DEFAULT_EVAL_BATCH = 16
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "float64": torch.float64}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UserParts:
    """What a user gave `Trainer` besides the recipe."""

    model: nn.Module | None = None
    plan: ParallelPlan | None = None
    train_loader: Any = None
    validation_loaders: Any = None
    backoff_policy: BackoffPolicy | None = None


@dataclass(frozen=True)
class StartingPoint:
    """The state and the weights that a job starts from."""

    state: TrainState
    weights: Checkpoint | None  # None takes the model's initial or pretrained weights
    resume: bool = False  # whether to restore the optimizer and the loaders from `weights` too
    is_new_run: bool = True  # False if `weights` is the run's own checkpoint

    @classmethod
    def of_new_run(cls, recipe: Recipe, group: ProcessGroup | None = None) -> "StartingPoint":
        path = recipe.checkpoint.finetune_from
        return cls(TrainState(), open_checkpoint(path, group) if path else None)

    def precedent(self) -> Precedent:
        return Precedent.of(self.weights) if self.weights and not self.is_new_run else Precedent()


@dataclass(frozen=True)
class Job:
    """A recipe resolved for a number of ranks: its model spec, layout, batch plans and data."""

    recipe: Recipe  # with its length and its ratios as steps
    written: Recipe  # in the user's own units, as the run stores it
    precedent: Precedent
    model_spec: ModelSpec
    layout: Layout
    train_plan: BatchPlan | None  # None when nothing is trained
    eval_plan: BatchPlan
    corpora: dict[str, Corpus]
    train_rows: TrainingRows | None
    sets: list[FileSet]
    test_set: FileSet | None
    generation: Generation | None  # as it will be after training

    @property
    def file_sets(self) -> list[FileSet]:
        return [*self.sets, self.test_set] if self.test_set else self.sets

    def eval_plan_for_files(self) -> BatchPlan:
        """Returns `eval_plan`, limited to the number of samples that one round of the files has.

        A compiled model pads every micro-batch to one shape, so a larger plan would waste work.
        """
        samples = sum(entry.schedule.samples(len(entry.rows)) for entry in self.file_sets)
        plan = self.eval_plan.limited_to(max(1, samples))
        return plan.capped(plan.local_batch_size) if plan.auto else plan

    def row_shapes(self, training: bool) -> RowShapes:
        """Returns the shapes of the training or validation rows, for rehearsing their memory use.

        Only rows from files are included, because nothing is known of a user's loader in advance.
        """
        if not training:
            return RowShapes.joined(entry.rows.shapes() for entry in self.file_sets)
        if not (self.train_rows and self.train_plan):
            return RowShapes.joined([])
        steps = self.recipe.training.train_iters or 1
        return self.train_rows.shapes(steps * self.train_plan.global_batch_size)

    def flops_per_token(self, parameters: int, frozen: int) -> float:
        """Returns the FLOPs that training takes. A frozen weight needs two products, not three."""
        arch = self.model_spec.arch
        if arch is None:
            return 6 * parameters - 2 * frozen
        return arch.flops_per_token(self.recipe.data.seq_len, frozen / parameters)

    def identity(self) -> dict[str, Any]:
        """Returns the values that a resume must not change, under the recipe keys that set them."""
        tokenizer, recipe = self.model_spec.tokenizer, self.recipe
        identity = {
            "model": self.model_spec.identity,
            **self.model_spec.changes,
            "data.tokenizer": tokenizer and tokenizer.fingerprint[:16],
            "data.seq_len": recipe.data.seq_len,
            "seed": recipe.seed,
        }
        if self.train_plan:
            identity["data.train"] = (
                self.train_rows.fingerprint[:16] if self.train_rows else "loader"
            )
        return identity

    def execution(self, defaults: Defaults) -> Execution:
        config = self.recipe.training
        precision = defaults.precision if config.precision == "auto" else config.precision
        compiled = defaults.compile if config.compile == "auto" else config.compile
        return Execution(DTYPES[precision], compiled, config.recompute)

    def decisions(self, sets: Sequence[AnySet], *, watching: bool = True) -> Decisions:
        """Builds the `Decisions` that act on the results of `sets`.

        Without `watching`, it leaves out `keep_best`, early stopping and the forgetting budgets, so
        the sets that those rules name need not be among `sets`.
        """
        if repeated := [name for name, n in Counter(s.name for s in sets).items() if n > 1]:
            raise RunError(f"validation: two sets are named {repeated[0]}")
        config, schedules = self.recipe.validation, {s.name: s.schedule for s in sets}
        if not watching:
            return Decisions(
                config.model_copy(update={"early_stopping": None}), None, schedules, {}
            )
        budgets = {s.name: s.max_regression for s in sets if s.max_regression is not None}
        return Decisions(config, self.recipe.checkpoint.keep_best, schedules, budgets)


def plan_job(
    recipe: Recipe,
    world_size: int,
    user: UserParts,
    *,
    training: bool,
    start: StartingPoint | None = None,
) -> Job:
    """Resolves `recipe` into a `Job` for `world_size` ranks, by default as a new run.

    The cheap checks come first. The corpora are opened last, because they may need tokenising.
    """
    data, validation = recipe.data, recipe.validation
    start = start or StartingPoint.of_new_run(recipe)
    precedent = start.precedent()
    model_spec = model_spec_of(recipe, user, start, precedent)
    layout = choose_layout(recipe.parallelism, world_size, model_spec.divisibility)
    train_plan, eval_plan = _batch_plans(recipe, layout, training)
    pack, batch = model_spec.isolates_documents, eval_plan.global_batch_size
    if training and data.train and data.mask_documents and layout.pp > 1 and not pack:
        raise RunError(PACKED_PIPELINE)

    def opener(source: Source, label: str) -> Corpus:
        if model_spec.tokenizer is None:
            raise RunError(f"{label} needs data.tokenizer")
        options = {"label": label, "cache_dir": data.cache_dir, "vocab_size": model_spec.vocab_size}
        return precedent.open_corpus(source, model_spec.tokenizer, **options)

    sets = file_sets(validation, opener, data.seq_len, pack, batch)
    test = validation.test
    test_set = open_test_set(test, opener, data.seq_len, pack) if test else None
    corpora, held_out = _training_corpora(recipe, opener, training)
    sets[:0] = [held_out_set(validation, *part, data.seq_len, pack, batch) for part in held_out]
    precedent.warn_of_differences(model_spec, data.seq_len)

    train_rows = None
    if corpora and data.train:
        weights = {name: source.weight for name, source in data.train.items()}
        train_rows = TrainingRows(
            corpora,
            weights,
            seq_len=data.seq_len,
            seed=recipe.seed,
            mask_documents=data.mask_documents,
        )
    in_steps, generation = recipe, None
    if train_plan:
        size = train_plan.global_batch_size
        steps = steps_of_run(recipe.training, train_rows, data.seq_len, size, start.state)
        in_steps = recipe.in_steps(steps)
        for warning in in_steps.idle_training_options():
            log.warning(warning)
        if model_spec.tokenizer and (before := model_spec.generation()):
            generation = after_training(before, model_spec.tokenizer, corpora.values())
            warn_of_other_templates(generation, (entry.rows.corpus for entry in sets))
    return Job(
        *(in_steps, recipe, precedent, model_spec, layout, train_plan, eval_plan),
        *(corpora, train_rows, sets, test_set, generation),
    )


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
        rope_per_window=precedent.rope_per_window,
    )
    return from_recipe(section, context)


def _training_corpora(
    recipe: Recipe, opener: Opener, training: bool
) -> tuple[dict[str, Corpus], list[tuple[str, Corpus]]]:
    """Returns the documents to train on by source, and each held-out part with its set's name."""
    sources = (recipe.data.train or {}).items()
    amounts = {name: source.holdout for name, source in sources if source.holdout}
    corpora = {
        name: opener(source, recipe.training_key(name))
        for name, source in sources
        if training or name in amounts
    }
    corpora, held_out = hold_out(corpora, amounts, recipe.seed)
    named = [(recipe.held_out()[source], corpus) for source, corpus in held_out.items()]
    return corpora if training else {}, named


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
                "this saves no memory; parallelism.tp or parallelism.pp would",
                *(plan.idle_replicas, plan.replicas, name),
            )
    return train, evaluation
