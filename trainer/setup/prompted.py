"""Opens a recipe's tasks and sample prompts as sets, for the model that will answer them."""

import logging
from collections.abc import Sequence

from ...data.reading.revisions import Revisions
from ..errors import RunError
from ..model.generation import after_training, stop_ids
from ..model.saved import Generation
from ..model.spec import ModelSpec
from ..recipe.recipe import Recipe
from ..tasks.opening import open_task
from ..tasks.samples import open_samples
from ..tasks.task import Prompting
from ..validation.config import RuleOptions
from ..validation.evaluator import FixedSet
from ..validation.sample_sets import SampleSet
from ..validation.schedule import Schedule
from ..validation.task_sets import TaskSet

log = logging.getLogger(__name__)


def prompted_sets(
    recipe: Recipe,
    model: ModelSpec,
    generation: Generation | None,
    revisions: Revisions,
    *,
    with_deferred: bool = True,
) -> list[FixedSet]:
    """Returns a set for each metric of each task, and one for each sample prompt.

    `generation` is how the model will be prompted once trained, if the job trains it.
    """
    config = recipe.validation
    names = [name for name, task in config.tasks.items() if with_deferred or not task.deferred]
    if not (names or config.samples):
        return []
    prompting = prompting_of(recipe, model, generation)
    sets: list[FixedSet] = [
        entry for name in names for entry in task_sets(recipe, name, prompting, revisions)
    ]
    if config.samples:
        options = RuleOptions(eval_interval=config.samples.eval_interval)
        schedule = Schedule.of_whole_set(config, options)
        sets += [
            SampleSet(f"samples/{number}", schedule, options, prompt, prompting)
            for number, prompt in enumerate(open_samples(config.samples, prompting), 1)
        ]
    return sets


def prompting_of(recipe: Recipe, model: ModelSpec, generation: Generation | None) -> Prompting:
    if (tokenizer := model.tokenizer) is None:
        key = "tasks" if recipe.validation.tasks else "samples"
        raise RunError(f"validation.{key} needs data.tokenizer")
    generation = generation or after_training(model.generation() or Generation(), tokenizer, [])
    return Prompting(
        tokenizer.with_template(generation.chat_template or tokenizer.chat_template),
        recipe.data.seq_len,
        model.vocab_size or tokenizer.vocab_size,
        generation.prompts_add_bos is not False,  # plain text is trained with BOS
        stop_ids(generation),
        recipe.seed,
    )


def task_sets(
    recipe: Recipe, name: str, prompting: Prompting, revisions: Revisions
) -> list[TaskSet]:
    """Returns a set for each metric of one of the recipe's tasks."""
    source, label = recipe.validation.tasks[name], f"validation.tasks.{name}"
    trusted = bool(recipe.model.trust_remote_code)
    task = open_task(source, prompting, label=label, trust_remote_code=trusted, revisions=revisions)
    schedule = Schedule.of_whole_set(recipe.validation, source)
    sets = [TaskSet(name, schedule, source, task, metric, prompting) for metric in task.metrics]
    _warn_of_cuts(label, sets)
    return sets


def _warn_of_cuts(label: str, sets: Sequence[TaskSet]) -> None:
    worst = max(sets, key=lambda entry: entry.cut_questions)
    if worst.cut_questions:
        log.warning(
            "%s: %s of %s questions do not fit data.seq_len, so their beginnings are cut off",
            *(label, f"{worst.cut_questions:,}", f"{worst.size:,}"),
        )
