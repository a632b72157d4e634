"""Finds the two models of a comparison, and checks all it can without building them."""

import logging
from dataclasses import dataclass, replace

from ...checkpointing.checkpoint import Checkpoint, open_checkpoint
from ...data.reading.hub import fetch
from ...data.tokens.tokenizer import Tokenizer
from ..devices import release_memory
from ..errors import USER_ERRORS, RunError
from ..model.saved import is_own_module
from ..parallel.world import World
from ..recipe.of_comparison import ComparisonRequest, NamedModel
from ..saving.config import CheckpointConfig
from ..state import TrainState
from .job import Job, StartingPoint, UserParts
from .planning import plan_job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ComparedModel:
    named: NamedModel
    weights: Checkpoint | None  # None for a pretrained model
    job: Job  # with no sets
    tokenizer: Tokenizer  # with the chat template that the model is prompted with
    borrows_template: bool = False  # whether that is the other model's

    @property
    def title(self) -> str:
        name = self.named.name
        is_run = self.weights and self.weights.path != self.named.folder
        return f"{name} at step {self.weights.step:,}" if self.weights and is_run else name

    @property
    def template_note(self) -> str:
        return f"{self.named.letter} has no chat template, and is prompted with the other model's"

    @property
    def vocab_size(self) -> int:
        return self.job.model_spec.vocab_size or self.tokenizer.vocab_size


def open_models(request: ComparisonRequest, world: World) -> tuple[ComparedModel, ComparedModel]:
    """Plans a job for each of A and B, and checks their files.

    Every rank must call this.
    """
    a, b = (_open(named, request, world) for named in request.models)
    given = request.settings.data.tokenizer
    if given and not (a.job.recipe.data.tokenizer or b.job.recipe.data.tokenizer):
        log.info("data.tokenizer is not used, as each model has a tokenizer of its own")
    return _with_a_template(a, b), _with_a_template(b, a)


def check_loading(model: ComparedModel, world: World) -> None:
    """Loads a model that runs through transformers, whose weights nothing else can check."""
    if model.job.model_spec.arch is None:
        with world.together("checking the model's weights"):
            try:
                model.job.model_spec.build()
            except USER_ERRORS as error:
                raise _error_in(model.named, error) from None
        release_memory()


def _error_in(named: NamedModel, error: Exception) -> RunError:
    """Says which model is at fault, in place of recipe keys that a comparison does not take."""
    text = str(error).removeprefix("model.from_pretrained: ")
    text, base_is_lost, _ = text.partition("give its new place as")
    advice = "compare an export of the run, made with --base" if base_is_lost else ""
    return RunError(f"{named}: {text}{advice}")


def _open(named: NamedModel, request: ComparisonRequest, world: World) -> ComparedModel:
    try:
        weights = open_checkpoint(named.folder, world.host) if named.run else None
        job = world.first_then_others(
            "finding the model's files", lambda: _plan(named, weights, request, world.size)
        )
    except USER_ERRORS as error:
        raise _error_in(named, error) from None
    tokenizer, generation = job.model_spec.tokenizer, job.generation
    assert tokenizer
    if generation and generation.chat_template:  # as the run's export would be prompted
        tokenizer = tokenizer.with_template(generation.chat_template)
    return ComparedModel(named, weights, job, tokenizer)


def _plan(
    named: NamedModel, weights: Checkpoint | None, request: ComparisonRequest, world_size: int
) -> Job:
    """A checkpoint is described by its own files, so any adapter in it is merged into its base."""
    if weights and is_own_module(weights.path):
        raise RunError(
            "it trained a module from Python, which only that code can build; score it with "
            "Trainer.evaluate"
        )
    settings, pretrained = request.settings, None if weights else named.name
    tokenizer = None if weights else _missing_tokenizer(named, request)
    recipe = settings.model_copy(
        update={
            "model": request.model.model_copy(update={"from_pretrained": pretrained}),
            "data": settings.data.model_copy(update={"train": None, "tokenizer": tokenizer}),
            "validation": settings.validation.model_copy(
                update={"sets": {}, "tasks": {}, "samples": None, "test": None}
            ),
            "checkpoint": CheckpointConfig(),
        }
    )
    start = StartingPoint(TrainState(), weights, is_new_run=not weights)
    job = plan_job(recipe, world_size, UserParts(), training=False, start=start)
    job.model_spec.check_weights()
    return job


def _missing_tokenizer(named: NamedModel, request: ComparisonRequest) -> str | None:
    """Returns `data.tokenizer` for a model that has none. One that has would misread another."""
    given = request.settings.data.tokenizer
    return given if given and not fetch(named.name, "tokenizer.json") else None


def _with_a_template(model: ComparedModel, other: ComparedModel) -> ComparedModel:
    """Lends a chat template to a model that has none, as a base model often has not."""
    if model.tokenizer.chat_template or not (template := other.tokenizer.chat_template):
        return model
    return replace(model, tokenizer=model.tokenizer.with_template(template), borrows_template=True)
