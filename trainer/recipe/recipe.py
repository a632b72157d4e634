"""Defines `Recipe`, the validated settings of a run. Nothing here imports torch."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ConfigDict, ValidationError, model_validator

from ...data.config import DataConfig, Source
from ...data.schema import NonNegativeInt, Section, UserPath
from ..engine.config import OptimizerConfig
from ..errors import RunError
from ..model.config import ModelConfig
from ..parallel.config import ParallelismConfig
from ..saving.config import CheckpointConfig
from ..tracking.config import LoggingConfig
from ..tracking.output import printable_errors
from ..training.config import TrainingConfig
from ..validation.config import ValidationConfig
from .messages import explain
from .moved_run import follow_the_folder
from .yaml_text import apply_overrides, as_yaml, read_recipe

_NEEDED_TO_TRAIN = {
    "run_dir": "the folder for its checkpoints and metrics",
    "data.train": "a file, glob or folder of text",
    "training.train_iters": "the number of updates, or else training.epochs or train_tokens",
    "training.global_batch_size": "the samples in one update",
}


R = TypeVar("R", bound="Recipe")


class Recipe(Section):
    """Everything that defines a run. Build one with `Recipe.load` or from its sections."""

    model_config = ConfigDict(hide_input_in_errors=True)  # a bad value may hold a credential

    run_dir: UserPath | None = None
    """Where the run is kept. If it holds a checkpoint, the run resumes."""
    seed: NonNegativeInt = 0
    """Sets the initial weights, the order of the data and any dropout."""
    model: ModelConfig = ModelConfig()
    data: DataConfig
    training: TrainingConfig = TrainingConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    validation: ValidationConfig = ValidationConfig()
    parallelism: ParallelismConfig = ParallelismConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()

    @model_validator(mode="before")
    @classmethod
    def _empty_sections_take_defaults(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        given = {k: v for k, v in values.items() if v is not None or k not in cls.model_fields}
        return {"data": {}, **given}

    @model_validator(mode="after")
    def _only_training_data_is_held_out(self) -> Self:
        for key, source in self.sources().items():
            if source.holdout and key.startswith("validation"):
                raise ValueError(f"{key}: holdout applies to data.train only; remove it")
        return self

    @classmethod
    @printable_errors()
    def load(cls, path: str | Path | None = None, overrides: Iterable[str] = ()) -> Self:
        """Reads a YAML file and `key=value` overrides. Raises `RunError` naming each bad key."""
        values = read_recipe(Path(path)) if path else {}
        if path:
            follow_the_folder(Path(path), values)
        return checked(cls, values, overrides)

    def check_for_training(self, *, own_loader: bool = False) -> None:
        """Raises `RunError` if the recipe lacks a key that training needs but scoring does not."""
        needed: dict[str, object] = {"run_dir": self.run_dir}
        if own_loader and self.data.train:
            raise RunError("data.train and train_loader both give training data; keep one")
        if not self.validation.skip_train:
            needed["data.train"] = self.data.train or own_loader
            one_epoch = own_loader and self.optimizer.schedule == "constant"
            needed["training.train_iters"] = self.training.has_length or one_epoch
            needed["training.global_batch_size"] = self.training.sized
        if missing := [key for key, value in needed.items() if not value]:
            lines = (
                f"{key}: is required to train; give {_NEEDED_TO_TRAIN[key]}" for key in missing
            )
            raise RunError("\n".join(lines))
        if not self.validation.skip_train and (size := self.training.oversized(self.data.seq_len)):
            raise RunError(size)
        if self.optimizer.warmup_ratio and own_loader and not self.training.has_length:
            raise RunError("optimizer.warmup_ratio needs the run's length; use warmup_iters")
        if self.training.epochs and not self.validation.skip_train:
            self._check_epochs(self.training.epochs)
        if not self.validation.skip_train:
            self._check_deferred()
            self._check_protections()
        if (parent := self.checkpoint.branch_from) and self.run_dir:
            own, parent = self.run_dir.resolve(), parent.resolve()
            if parent == own or parent.is_relative_to(own / "checkpoints"):
                raise RunError(
                    f"checkpoint.branch_from is in run_dir, {self.run_dir}; give the branch a new "
                    "run_dir, or remove branch_from to resume that run"
                )

    def _check_deferred(self) -> None:
        """Refuses any rule that would make the run depend on when `heldout score` gets to a set."""
        config, keep_best = self.validation, self.checkpoint.keep_best
        stopping = config.early_stopping
        watched: list[tuple[str, object]] = [
            ("checkpoint.keep_best", keep_best and config.deferred_behind(keep_best)),
            ("validation.early_stopping", stopping and config.deferred_behind(stopping.set)),
        ]
        for name in config.deferred:
            if config.declared[name].protected_by:
                watched.append((f"{config.key_of(name)}.protected_by", name))
            if config.declared[name].max_regression is not None:
                budget = f"{config.key_of(name)}.max_regression, with"
                watched.append((f"{budget} stop_on_regression", config.stop_on_regression and name))
                watched.append((f"{budget} checkpoint.keep_best", keep_best and name))
        for key, deferred in watched:
            if deferred:
                raise RunError(
                    f"{key}: {deferred} is deferred, so the run would depend on when it is scored; "
                    "remove one of the two"
                )

    def _check_protections(self) -> None:
        sources = self.data.train or {}
        for key, name in self.validation.protections.items():
            if len(sources) < 2:
                raise RunError(f"{key}: steering needs a blend of two or more in data.train")
            if name not in sources:
                raise RunError(f"{key}: {self._no_such_source(name)}")
            if isinstance(sources[name].weight, dict):
                raise RunError(
                    f"{key}: the weight of {name} cannot both follow a schedule and be steered; "
                    "give it one number, which is where steering starts"
                )

    def _no_such_source(self, name: str) -> str:
        return f'no source is named "{name}" (there are: {", ".join(self.data.train or ())})'

    def _check_epochs(self, epochs: float | dict[str, float]) -> None:
        if not (sources := self.data.train):
            raise RunError("training.epochs counts passes over data.train; use train_iters")
        if isinstance(epochs, dict):
            if unknown := [name for name in epochs if name not in sources]:
                raise RunError(f"training.epochs: {self._no_such_source(unknown[0])}")
        elif len(sources) > 1 and any(s.weight is not None for s in sources.values()):
            raise RunError(
                "training.epochs: weighted sources finish their epochs at different times; "
                f"name the one to count, as in {{{next(iter(sources))}: {epochs:g}}}"
            )

    def in_steps(self, train_iters: int | None) -> Self:
        """Returns the same recipe with its length and its ratios given as steps."""
        length = {"train_iters": train_iters, "epochs": None, "train_tokens": None}
        sections = {
            "training": self.training.model_copy(update=length),
            "optimizer": self.optimizer.without_ratios(train_iters or 0),
        }
        return self.model_copy(update=sections)

    def idle_training_options(self) -> Iterator[str]:
        """Yields a warning for each training option that cannot take effect in this run.

        These are not errors, so that an override can shorten a run for a trial.
        """
        iters, profile, optimizer = self.training.train_iters, self.training.profile, self.optimizer
        if iters and profile and profile.start > iters:
            yield f"training.profile starts after the last step, {iters}, so nothing is traced"
        if iters and optimizer.warmup_iters >= iters and optimizer.schedule != "constant":
            yield f"optimizer.warmup_iters covers all {iters} steps, so the rate never decays"
        if self.validation.early_stopping and not self.validation.periodic:
            yield "validation.early_stopping cannot stop the run early without eval_interval"

    def sources(self) -> dict[str, Source]:
        """Returns every training, validation and test source, by its dotted key in the recipe."""
        sets, test = self.validation.sets, self.validation.test
        return {
            **{self.training_key(name): source for name, source in (self.data.train or {}).items()},
            **{f"validation.sets.{name}": source for name, source in sets.items()},
            **({"validation.test": test} if test else {}),
        }

    def held_out(self) -> dict[str, str]:
        """Returns the name of each set that is held out of a training source, by that source."""
        sources = self.data.train or {}
        return {
            name: "holdout" if list(sources) == ["train"] else f"holdout/{name}"
            for name, source in sources.items()
            if source.holdout
        }

    def training_key(self, name: str) -> str:
        return "data.train" if list(self.data.train or ()) == ["train"] else f"data.train.{name}"

    def resolved(self) -> dict[str, Any]:
        """Returns the recipe as JSON values, with defaults, that load back as the same run."""
        values = self.model_dump(mode="json")
        values["model"] = {k: v for k, v in values["model"].items() if v is not None}
        # Sources keep only the options that were given, because leaving an option out can mean
        # something different from giving its default value.
        given = self.model_dump(mode="json", exclude_unset=True)
        for section, key in (
            ("data", "train"),
            ("validation", "sets"),
            ("validation", "tasks"),
            ("validation", "samples"),
            ("validation", "loader_options"),
            ("validation", "test"),
        ):
            values[section][key] = given.get(section, {}).get(key, values[section][key])
        return values

    def to_yaml(self) -> str:
        return as_yaml(self.resolved())


def checked(kind: type[R], values: dict[str, Any], overrides: Iterable[str]) -> R:
    """Applies `overrides` to `values`, in place, and raises `RunError` naming each bad key."""
    apply_overrides(values, overrides)
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise RunError(explain(error, kind)) from None
