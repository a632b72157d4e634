"""Defines `Job`, a recipe resolved for a number of ranks, and what it is planned from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from ...checkpointing.checkpoint import Checkpoint, open_checkpoint
from ...data.rows.blend import TrainingRows
from ...data.rows.heaviest_batch import RowShapes
from ...data.tokens.corpus import Corpus
from ..devices.base import Defaults
from ..engine.batch_plan import BatchPlan
from ..engine.search import BackoffPolicy
from ..errors import RunError
from ..model.saved import Generation
from ..model.spec import ModelSpec
from ..parallel.blocks import Execution
from ..parallel.layout import Layout
from ..parallel.mesh import Mesh
from ..parallel.plan import ParallelPlan
from ..parallel.world import World
from ..recipe.recipe import Recipe
from ..state import TrainState
from ..training.blending import Blending
from ..validation.decisions import Decisions
from ..validation.evaluator import AnySet, FixedSet, aliases_of
from ..validation.groups import without_deferred_groups
from ..validation.sets import FileSet, check_distinct
from ..validation.steering import Protection, Steering
from .compile_rule import PlannedWork
from .released import Precedent

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "float64": torch.float64}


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
    run_dir: Path | None = None  # the folder with the history that led to `state`, if there is one
    branches: bool = False  # whether that history is a parent's, which the job must make its own

    @classmethod
    def of_new_run(cls, recipe: Recipe, group: ProcessGroup | None = None) -> "StartingPoint":
        path = recipe.checkpoint.branch_from or recipe.checkpoint.finetune_from
        if path and (path / "config.json").exists():
            raise RunError(f"{path} is a model and not a run; give it as model.from_pretrained")
        weights = open_checkpoint(path, group) if path else None
        if weights and recipe.checkpoint.branch_from:
            return cls.resuming(weights, branches=True)
        return cls(TrainState(), weights)

    @classmethod
    def resuming(cls, weights: Checkpoint, *, branches: bool = False) -> "StartingPoint":
        state = TrainState.from_json(weights.state, weights.path)
        return cls(state, weights, True, False, weights.run_dir, branches)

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
    blending: Blending | None
    train_rows: TrainingRows | None  # as the recipe plans them, before any steering
    sets: list[FixedSet]
    test_set: FileSet | None
    generation: Generation | None  # as it will be after training
    compiles: bool = False  # whether `settle_compilation` chose to, on a device that has the choice

    @property
    def fixed_sets(self) -> list[FixedSet]:
        return [*self.sets, self.test_set] if self.test_set else self.sets

    @property
    def file_sets(self) -> list[FileSet]:
        return [entry for entry in self.fixed_sets if isinstance(entry, FileSet)]

    def eval_plan_for_files(self) -> BatchPlan:
        """Returns `eval_plan`, limited to the samples, questions and prompts of one round.

        A compiled model pads every micro-batch to one shape, so a larger plan would waste work.
        """
        samples = sum(max(1, entry.samples_per_round) for entry in self.fixed_sets)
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
        steered = self.recipe.validation.protections.values()
        return self.train_rows.shapes(steps * self.train_plan.global_batch_size, steered)

    def flops_per_token(self, parameters: int, frozen: int) -> float:
        """Returns the FLOPs that training takes. A frozen weight needs two products, not three."""
        arch = self.model_spec.arch
        if arch is None:
            return (6 * parameters - 2 * frozen) * (1 - self.model_spec.idle_share)
        return arch.flops_per_token(self.recipe.data.seq_len, frozen / parameters)

    def identity(self) -> dict[str, Any]:
        return run_identity(self.recipe, self.model_spec, trains=bool(self.train_plan))

    def repays_compiling(self, defaults: Defaults) -> bool:
        """Whether `compile: auto` would compile this as a new long run, if there is a compiler.

        A user's loader is left out: its rows may be short, and compiled blocks would pad them.
        """
        config, spec, seq_len = self.recipe.training, self.model_spec, self.recipe.data.seq_len
        if not (defaults.compile_long_runs and config.compile == "auto" and _suits_compiling(spec)):
            return False
        if not (self.train_plan and self.train_rows) or config.precision == "float64":
            return False
        # Compiling saves elementwise work, which a frozen weight needs as much as a trained one.
        if spec.arch:
            flops = spec.arch.flops_per_token(seq_len)
        else:  # built on the meta device
            flops = self.flops_per_token(sum(p.numel() for p in spec.build().parameters()), 0)
        tokens, steps = self.train_plan.global_batch_size * seq_len, config.train_iters or 0
        return PlannedWork(flops, tokens, steps, self.layout.world_size).repays_compiling

    def execution(self, defaults: Defaults) -> Execution:
        config = self.recipe.training
        precision = defaults.precision if config.precision == "auto" else config.precision
        # The model may not be the run's own, as when the baseline is scored.
        by_default = defaults.compile or (self.compiles and _suits_compiling(self.model_spec))
        compiled = by_default if config.compile == "auto" else config.compile
        recompute = config.recompute if self.model_spec.recomputes else "none"
        return Execution(DTYPES[precision], compiled, recompute)

    def mesh(self, world: World) -> Mesh:
        """Makes the process groups, and tries the model's plan there. Every rank must call this."""
        mesh = Mesh(world, self.layout)
        self.model_spec.check_layout(mesh)
        return mesh

    def decisions(self, sets: Sequence[AnySet], *, watching: bool = True) -> Decisions:
        """Builds the `Decisions` that act on the results of `sets`.

        Without `watching`, it leaves out `keep_best`, early stopping and the forgetting budgets, so
        the sets that those rules name need not be among `sets`.
        """
        config, measures = self.recipe.validation, {s.name: s.measure for s in sets if s.measure}
        check_distinct([*config.tasks, *(entry.name for entry in sets)])
        schedules = {s.name: s.schedule for s in sets if s.name in measures}
        aliases = aliases_of(sets)
        if self.train_plan:
            config = without_deferred_groups(config, list(schedules), aliases)
        if not watching:
            config = config.model_copy(update={"early_stopping": None})
            return Decisions(config, None, schedules, {}, measures, aliases)
        budgets = {s.name: s.budget for s in sets if s.budget is not None}
        keep_best = self.recipe.checkpoint.keep_best
        return Decisions(config, keep_best, schedules, budgets, measures, aliases)

    def steering(self, sets: Sequence[AnySet]) -> Steering:
        return Steering(
            {
                s.name: Protection(s.protected_by, s.budget or 0, s.schedule, s.measure)
                for s in sets
                if self.train_rows and s.protected_by and s.measure
            }
        )


def _suits_compiling(model: ModelSpec) -> bool:
    """Whether the model's blocks are known to compile whole, and to see one shape in every step.

    That leaves out a user's module, a model's own code, a transformers model that takes any of the
    slower ways that its notes tell of, and the experts and images whose shapes follow the data.
    """
    if model.arch:
        return True
    is_known = bool(model.config) and not model.config.get("auto_map") and not model.notes
    has_experts = bool(model.divisibility.experts or model.idle_share)
    return is_known and model.isolates_documents and not (has_experts or model.sees_images)


def run_identity(recipe: Recipe, model_spec: ModelSpec, *, trains: bool) -> dict[str, Any]:
    """Returns the values that a resume must not change, under the recipe keys that set them."""
    tokenizer = model_spec.tokenizer
    return {
        "model": model_spec.identity,
        **model_spec.changes,
        "data.tokenizer": tokenizer and tokenizer.fingerprint[:16],
        "data.seq_len": recipe.data.seq_len,
        "seed": recipe.seed,
        **({"data.train": "files" if recipe.data.train else "loader"} if trains else {}),
    }
