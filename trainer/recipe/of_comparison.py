"""Works out what `heldout compare` is to score, from its arguments and its runs' recipes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...data.config import Source
from ..errors import RunError
from ..model.config import ModelConfig
from ..tasks.config import TaskSource
from .of_run import split_arguments, stored_recipe, without_trust
from .recipe import Recipe, checked

# These change how a model is loaded, and not which model it is.
_MODEL_KEYS = ("trust_remote_code", "implementation", "max_position_embeddings")


@dataclass(frozen=True)
class NamedModel:
    """A or B, as the command line gives it."""

    letter: str
    name: str
    run: Recipe | None  # the recipe that it was trained with, if it is a run or a checkpoint

    def __str__(self) -> str:
        return f"{self.letter} ({self.name})"

    @property
    def folder(self) -> Path:
        return Path(self.name).expanduser()

    @property
    def set_names(self) -> Collection[str]:
        return self.run.validation.sets.keys() if self.run else ()


@dataclass(frozen=True)
class ComparisonRequest:
    models: tuple[NamedModel, NamedModel]
    # A recipe of sets for each run, by its letter. A RECIPE, or overrides alone, has the key None.
    # They differ only in their sets and their seed.
    recipes: dict[str | None, Recipe]
    model: ModelConfig  # the options that both models are loaded with

    @property
    def settings(self) -> Recipe:
        return next(iter(self.recipes.values()))


def comparison_request(a: str, b: str, arguments: Sequence[str]) -> ComparisonRequest:
    """Reads the command line of `heldout compare`, and the recipes that it leads to.

    `arguments` are `[RECIPE] [KEY=VALUE]...`. With no RECIPE, the sets are those of the runs.
    """
    models = _named_model("A", a), _named_model("B", b)
    recipe, overrides = split_arguments(arguments)
    if recipe and recipe.is_dir():
        raise RunError(f"{recipe} is a folder, not a recipe; two models are compared at a time")
    of_model = [o for o in overrides if o.startswith(("model.", "model="))]
    overrides = [o for o in overrides if o not in of_model]
    runs = {model.letter: model.run for model in models if model.run}
    recipes: dict[str | None, Recipe]
    if recipe or not runs:
        recipes = {None: Recipe.load(recipe, ["model={}", *overrides])}
    else:
        recipes = {letter: checked(Recipe, _sets_of(letter, runs), overrides) for letter in runs}
    if not any(
        r.validation.declared or r.validation.test or r.held_out() for r in recipes.values()
    ):
        raise RunError(
            "validation.sets: name at least one set to compare on, in a RECIPE or as "
            "validation.sets.NAME=FILE"
        )
    return ComparisonRequest(models, recipes, _model_options(of_model))


def _named_model(letter: str, name: str) -> NamedModel:
    model = NamedModel(letter, name, None)
    if not name or ("=" in name and not model.folder.exists()):
        raise RunError(f'{letter}: "{name}" is no model; give both models first, then the rest')
    folder = model.folder
    if folder.is_file():
        raise RunError(f"{model} is a file; give a hub id, a model folder, a run or a checkpoint")
    if not folder.is_dir() or (folder / "config.json").exists():
        return model
    if (folder / "adapter_config.json").exists():
        raise RunError(f"{model} is an adapter; give the run that trained it, or a merged model")
    if not (folder / "recipe.yaml").is_file():
        raise RunError(
            f"{model} is not a model folder, a run or a checkpoint: it has no config.json and no "
            "recipe.yaml"
        )
    try:
        return NamedModel(letter, name, stored_recipe(folder))
    except RunError as error:
        raise RunError(f"{model}: {error}") from None


def _sets_of(letter: str, runs: dict[str, Recipe]) -> dict[str, Any]:
    """Returns a recipe's values with one run's sets, and the settings that the runs share.

    It has the other run's sets too, where their names are free, so that an override may name any.
    Nothing else is taken from a run, which may be a stranger's, or made for another machine.
    """
    own, both = runs[letter], list(runs.values())
    sets = {name: source for run in both for name, source in run.validation.sets.items()}
    sets |= own.validation.sets
    tasks = {name: task for run in (*both, own) for name, task in run.validation.tasks.items()}
    precisions = {run.training.precision for run in both}
    train = own.data.train if own.held_out() else None
    return {
        "seed": own.seed,
        "data": {
            "seq_len": min(run.data.seq_len for run in both),
            "train": train and {name: _files(source) for name, source in train.items()},
            "cache_dir": next(filter(None, map(_shared_cache, both)), None),
        },
        "training": {"precision": precisions.pop() if len(precisions) == 1 else "auto"},
        "validation": {
            "sets": {name: _files(source) for name, source in sets.items()},
            "tasks": {name: _questions(task) for name, task in tasks.items()},
            "test": own.validation.test and _files(own.validation.test),
        },
    }


def _shared_cache(run: Recipe) -> Path | None:
    """Returns the run's token cache, unless writing there would change the run's folder."""
    cache, folder = run.data.cache_dir, run.run_dir
    is_inside = cache and folder and cache.expanduser().resolve().is_relative_to(folder.resolve())
    return None if is_inside else cache


def _files(source: Source) -> dict[str, Any]:
    """Returns a source's files and how to read them, without its weight, schedule or budget."""
    keys = Source.model_fields.keys() - {"weight"}
    return source.model_dump(mode="json", include=keys, exclude_none=True)


def _questions(task: TaskSource) -> Any:
    """Returns what a task asks and how it is graded, without its rules or its leave to run code."""
    keys = TaskSource.model_fields.keys() - {"metric"}
    return without_trust(task.model_dump(mode="json", include=keys, exclude_none=True))


def _model_options(overrides: Sequence[str]) -> ModelConfig:
    for key in (override.partition("=")[0] for override in overrides):
        if key.removeprefix("model.") not in _MODEL_KEYS:
            raise RunError(
                f"{key}: A and B say which models are compared; of the model's keys, only "
                f"{', '.join(_MODEL_KEYS)} can be set"
            )
    # Some of these keys are valid only beside `from_pretrained`, which each model then replaces.
    values = {"model": {"from_pretrained": "A"}, "data": {"seq_len": 1}}
    return checked(Recipe, values, overrides).model
