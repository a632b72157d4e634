"""The recipe's `validation` section.

A recipe can give its sets as one source, a list or a mapping. All three become a mapping from name
to set here, so the rest of the code handles only that form.
"""

import re
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, field_validator, model_validator

from ...data.config import NonEmpty, Source
from ...data.schema import (
    FITS_A_FLOAT,
    Name,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Section,
    expanded,
)
from ..engine.config import MicroBatchSize
from ..tasks.config import SamplePrompts, TaskSource
from .task_names import named_tasks

MAX_SETS = 10_000
UNLIKE = (
    "cannot be averaged. A group has only losses, or only metrics that are better in the same "
    "direction"
)
Window = Literal["rolling", "fixed"]
_NEED_A_SET = (
    "eval_interval",
    "baseline_from",
    "eval_at_step_zero",
    "eval_iters",
    "validation_set_names",
)


class RuleOptions(Section):
    """The options that sets and tasks share."""

    eval_interval: PositiveInt | None = None
    """Overrides `validation.eval_interval` for this set."""
    max_regression: NonNegativeFloat | None = None
    """A forgetting budget: how much worse than its baseline the loss or the metric may get."""
    protected_by: Name | None = None
    """A training source whose share is steered to keep this set within its `max_regression`."""


class SetOptions(RuleOptions):
    eval_iters: PositiveInt | None = None
    """Overrides `validation.eval_iters` for this set. An explicit null scores the whole set."""
    eval_window: Window | None = None
    """Overrides `validation.eval_window` for this set."""


class ValidationSet(SetOptions, Source):
    """A validation set's data source, together with its per-set options."""

    deferred: bool = False
    """Leave this set to `heldout score`. Training neither reads nor scores it."""


class ValidationTask(RuleOptions, TaskSource):
    """A benchmark, together with its rules, which watch its `metric`."""

    deferred: bool = False
    """Leave this task to `heldout score`. Training neither reads nor scores it."""


class ValidationSamples(SamplePrompts):
    eval_interval: PositiveInt | None = None
    """Overrides `validation.eval_interval` for the samples."""

    @model_validator(mode="before")
    @classmethod
    def _from_prompts(cls, value: Any) -> Any:
        return {"prompts": value} if isinstance(value, str | list | tuple) else value


class Group(Section):
    sets: tuple[Name, ...] = Field(min_length=1)
    """The member sets or tasks, by name or by a pattern such as `suite/*`."""
    average: Literal["macro", "micro"] = "macro"
    """`macro` weighs each set equally, `micro` by its tokens, or a task by its questions."""

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, value: Any) -> Any:
        return {"sets": value} if isinstance(value, list | tuple) else value


class EarlyStopping(Section):
    set: Name
    """The set, task or group to watch."""
    patience: PositiveInt = 3
    """Stop when it is scored this many times in a row without a new best."""
    min_delta: NonNegativeFloat = 0.0
    """A new best must beat the old one by more than this, in nats or in the metric's own unit."""


class ValidationConfig(Section):
    sets: dict[Name, ValidationSet] = Field(default={}, max_length=MAX_SETS)
    """Name -> source; or a list of sources, named by `validation_set_names` or by index."""
    tasks: dict[Name, ValidationTask] = Field(default={}, max_length=MAX_SETS)
    """Name -> benchmark; or a list of the harness's task names."""
    samples: ValidationSamples | None = None
    """Prompts whose answers are written down at each round."""
    validation_set_names: tuple[Name, ...] | None = None
    """Names for a list of sets or of your own loaders."""
    multiple_validation_sets: bool | None = None
    """Inferred from the sets. If false, a second set or `validation_set_names` is an error."""
    loader_options: dict[Name, SetOptions] = {}
    """Name -> per-set options, for sets that come from your own loaders."""
    test: Source | None = None
    """The test set: a single source that is scored once, in full, when the run ends."""
    eval_interval: PositiveInt | None = None
    """Steps between rounds. There is always a round at `train_iters`."""
    start_eval_at_iter: NonNegativeInt = 0
    """No periodic round runs before this step."""
    eval_at_step_zero: bool = False
    """Score every set before the first update: the baseline that `delta` is measured from."""
    baseline_from: NonEmpty | None = None
    """A run whose baseline, or a model whose scores, `delta` is measured from instead."""
    eval_iters: PositiveInt | None = None
    """Score `eval_iters` × `eval_global_batch_size` samples of a set. null is the whole set."""
    eval_window: Window | None = None
    """With `eval_iters`: `rolling` (the default) moves on each round, `fixed` starts at row 0."""
    full_validation: bool | None = None
    """true forbids `eval_iters`, and false requires it. Sets are scored whole by default."""
    eval_global_batch_size: Annotated[PositiveInt, FITS_A_FLOAT] | None = None
    """Samples in one validation batch. Defaults to training's global batch, or 16 without one."""
    eval_micro_batch_size: MicroBatchSize = "auto"
    """Samples in one replica's forward pass. `auto` finds the largest that fits."""
    eval_per_device_batch_size: PositiveFloat | None = None
    """Samples in one forward pass of the whole job, divided by its ranks. May be a fraction."""
    skip_train: bool = False
    """Score the sets and the test set, log the results, and do not train."""
    groups: dict[Name, Group] = {}
    """Name -> sets to average. There is no combined loss unless you ask for one here."""
    early_stopping: EarlyStopping | None = None
    """End the run when a set or group stops improving."""
    stop_on_regression: bool = False
    """End the run, rather than warn, when a set passes its `max_regression`."""

    @model_validator(mode="before")
    @classmethod
    def _name_the_sets(cls, section: Any) -> Any:
        if not isinstance(section, Mapping) or "sets" not in section:
            return section
        sets = section["sets"] or {}
        for name, entry in sets.items() if isinstance(sets, Mapping) else ():
            is_held_out = str(name).partition("/")[0] == "holdout"
            if is_held_out and isinstance(entry, Mapping) and "path" not in entry:
                raise ValueError(
                    f"{name}: a held-out part takes no options; to give it some, put its documents "
                    "in a file of their own"
                )
        if isinstance(sets, Mapping) and isinstance(sets.get("path", {}), Mapping | Source):
            return {**section, "sets": sets}
        sources = list(sets) if isinstance(sets, list | tuple) else [sets]
        names = cls(validation_set_names=section.get("validation_set_names")).names(len(sources))
        return {**section, "sets": dict(zip(names, sources, strict=True))}

    @field_validator("tasks", mode="before")
    @classmethod
    def _name_the_tasks(cls, value: Any) -> Any:
        return named_tasks(value)

    @field_validator("baseline_from", mode="before")
    @classmethod
    def _with_the_home_folder(cls, value: Any) -> Any:
        is_path = isinstance(value, Path) or (isinstance(value, str) and value.startswith("~"))
        return str(expanded(Path(value))) if is_path else value

    @field_validator("test", mode="before")
    @classmethod
    def _one_test_set(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) or (isinstance(value, Mapping) and "path" not in value):
            raise ValueError(
                "there is one test set. For one set of several files write {path: [a, b]}; "
                "score several sets with `heldout eval`"
            )
        return value

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        repeated = [name for name, n in Counter(self.validation_set_names or ()).items() if n > 1]
        if repeated:
            raise ValueError(f"validation_set_names has duplicate names: {', '.join(repeated)}")
        if self.multiple_validation_sets is False and self.validation_set_names:
            raise ValueError("validation_set_names needs multiple_validation_sets: true")
        if self.sets:
            self.check_names(list(self.sets))
        if self.test and self.test.split_by:
            raise ValueError("test is one set, so it cannot have split_by")
        per_set: dict[str, SetOptions] = {**self.sets, **self.loader_options}
        capped = self.eval_iters or any(options.eval_iters for options in per_set.values())
        if self.full_validation and capped:
            raise ValueError("full_validation scores whole sets and eval_iters caps them; keep one")
        if self.full_validation is False and not capped:
            raise ValueError("full_validation: false needs eval_iters, to say how much to score")
        if self.start_eval_at_iter and not self.periodic:
            raise ValueError("start_eval_at_iter has no effect without eval_interval; set one")
        for name, options in per_set.items():
            if options.eval_window and not self.iters_of(options):
                raise ValueError(f"set {name}: eval_window has no effect without eval_iters")
        return self

    @model_validator(mode="after")
    def _tasks_stand_apart(self) -> Self:
        if taken := [name for name in self.tasks if name in self.sets or name in self.groups]:
            raise ValueError(f"task {taken[0]} has the name of a set or a group; rename one")
        for name, group in self.groups.items() if self.tasks else ():
            sets, tasks = (
                [member for member in section if any(fnmatchcase(member, p) for p in group.sets)]
                for section in (self.sets, self.tasks)
            )
            if sets and tasks:  # found here, as a deferred member is not opened until it is scored
                raise ValueError(f"groups.{name}: {sets[0]} and {tasks[0]} {UNLIKE}")
        return self

    @model_validator(mode="after")
    def _rules_have_what_they_need(self) -> Self:
        rules = {f"set {name}": options for name, options in self.loader_options.items()} | {
            f"{'task' if name in self.tasks else 'set'} {name}": options
            for name, options in self.declared.items()
        }
        for name, options in rules.items():
            if options.max_regression is not None and not self.has_baseline:
                raise ValueError(
                    f"{name}: max_regression needs eval_at_step_zero: true, or baseline_from"
                )
            if options.protected_by and options.max_regression is None:
                raise ValueError(f"{name}: protected_by needs max_regression, its budget")
            if options.protected_by and not (options.eval_interval or self.eval_interval):
                raise ValueError(f"{name}: protected_by needs eval_interval, to steer by")
        if self.stop_on_regression and all(o.max_regression is None for o in rules.values()):
            raise ValueError("stop_on_regression needs a set with max_regression")
        return self

    @property
    def declared(self) -> Mapping[str, ValidationSet | ValidationTask]:
        """Returns the sets and then the tasks, by name. It is a view, as loops ask for it."""
        return ChainMap[str, Any](self.tasks, self.sets)

    def key_of(self, name: str) -> str:
        return f"validation.{'tasks' if name in self.tasks else 'sets'}.{name}"

    @property
    def has_work(self) -> bool:
        return bool(self.sets or self.tasks or self.samples or self.test)

    @property
    def has_baseline(self) -> bool:
        return bool(self.eval_at_step_zero or self.baseline_from)

    @property
    def protections(self) -> dict[str, str]:
        """Returns the source that protects a set, by the key that names it."""
        sections: dict[str, Mapping[str, RuleOptions]]
        sections = {"sets": self.sets, "tasks": self.tasks, "loader_options": self.loader_options}
        return {
            f"validation.{section}.{name}.protected_by": options.protected_by
            for section, sets in sections.items()
            for name, options in sets.items()
            if options.protected_by
        }

    @property
    def periodic(self) -> bool:
        per_set = [*self.declared.values(), *self.loader_options.values()]
        return bool(
            self.eval_interval
            or (self.samples and self.samples.eval_interval)
            or any(options.eval_interval for options in per_set)
        )

    @property
    def deferred(self) -> list[str]:
        return [name for name, source in self.declared.items() if source.deferred]

    def deferred_behind(self, name: str) -> str | None:
        """Returns a deferred set that the set or group `name` needs, if there is one."""
        patterns = self.groups[name].sets if name in self.groups else (name,)
        return next(filter(None, map(self.deferred_match, patterns)), None)

    def deferred_match(self, pattern: str) -> str | None:
        """Returns a deferred set that a name or a pattern matches, if there is one.

        The parts of a `split_by` set and the metrics of a task are not known until it is read, so
        any that could match count.
        """
        if pattern in self.declared:
            return pattern if self.declared[pattern].deferred else None
        split = {n: n in self.tasks or bool(self.sets[n].split_by) for n in self.deferred}
        return next((name for name in split if _may_match(pattern, name, split[name])), None)

    def idle_options(self, set_count: int) -> str | None:
        """Returns a warning about options that have no effect, or None if there are none.

        They are not errors, because an override that removes the sets or the cap leaves them set.
        """
        if not (set_count or self.deferred or self.samples):
            idle = [key for key in _NEED_A_SET if getattr(self, key)]
            return f"validation: {', '.join(idle)} will do nothing without sets" if idle else None
        if self.eval_iters and self.tasks and not (self.sets or self.loader_options):
            return "validation.eval_iters does not shorten a task; give the task a limit"
        per_set = [*self.sets.values(), *self.loader_options.values()]
        if self.eval_window == "fixed" and not (
            self.eval_iters or any(o.eval_iters for o in per_set)
        ):
            return "validation.eval_window does nothing without eval_iters: sets are scored whole"
        return None

    def iters_of(self, options: SetOptions) -> int | None:
        return options.eval_iters if "eval_iters" in options.model_fields_set else self.eval_iters

    def names(self, count: int) -> list[str]:
        """Returns names for `count` sets given as a list: `validation_set_names`, or indices."""
        names = self.validation_set_names
        if names is not None and len(names) != count:
            raise ValueError(
                f"validation_set_names has {len(names)} name(s) for {count} set(s); give each one"
            )
        return list(names or map(str, range(count)))

    def check_names(self, names: Sequence[str]) -> None:
        TypeAdapter(list[Name]).validate_python(names)
        if self.multiple_validation_sets is False and len(names) > 1:
            raise ValueError(f"there are {len(names)} sets, but multiple_validation_sets is false")
        if self.validation_set_names and self.names(len(names)) != list(names):
            raise ValueError("validation_set_names is for a list; these sets already have names")


def _may_match(pattern: str, name: str, is_split: bool) -> bool:
    """Returns whether `pattern` matches the set `name`, or could match a part, `name/VALUE`."""
    if not is_split:
        return fnmatchcase(name, pattern)
    fixed, parts = re.split(r"[*?[]", pattern)[0], f"{name}/"
    return fixed.startswith(parts) or (fixed != pattern and parts.startswith(fixed))
