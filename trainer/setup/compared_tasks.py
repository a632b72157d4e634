"""Opens the tasks of a comparison for each model, which is prompted in its own way."""

from collections import Counter
from dataclasses import replace

from ..recipe.of_comparison import ComparisonRequest
from ..recipe.recipe import Recipe
from ..tasks.task import Prompting
from ..validation.comparison import OWN_TEMPLATES, PairedTask
from ..validation.config import ValidationTask
from .compared_sets import Models
from .prompted import prompting_of, task_sets
from .released import Precedent


def open_tasks(request: ComparisonRequest, models: Models) -> list[PairedTask]:
    """Returns each metric of the recipe's tasks, or of both runs'.

    A name that means another task in each run gives two, `NAME (A)` and `NAME (B)`.
    """
    distinct: list[tuple[str, ValidationTask, str | None, Recipe]] = []
    for letter, recipe in request.recipes.items():
        for name, source in recipe.validation.tasks.items():
            if (name, source) not in (entry[:2] for entry in distinct):
                distinct.append((name, source, letter, recipe))
    uses, paired = Counter(name for name, *_ in distinct), []
    for name, source, letter, recipe in distinct:
        # A run's dataset is read at the commit that the run read.
        owners = [m for m in models if m.named.run and name in m.named.run.validation.tasks]
        owner = next((m for m in owners if m.named.letter == letter), next(iter(owners), None))
        revisions = (owner.job.precedent if owner and letter else Precedent()).revisions
        trusting = recipe.model_copy(update={"model": request.model})
        for_a, for_b = _promptings(models)
        sides = [task_sets(trusting, name, for_a, revisions)] * 2
        if not _prompt_alike(for_a, for_b):  # opening a task loads its dataset, and is slow
            sides[1] = task_sets(trusting, name, for_b, revisions)
        if uses[name] > 1:
            sides = [[replace(s, task_name=f"{name} ({letter})") for s in side] for side in sides]
        notes = _template_notes(source, models)
        paired += [PairedTask((a, b), notes) for a, b in zip(*sides, strict=True)]
    return paired


def _promptings(models: Models) -> list[Prompting]:
    a, b = (
        replace(
            prompting_of(m.job.recipe, m.job.model_spec, m.job.generation), tokenizer=m.tokenizer
        )
        for m in models
    )
    if a.tokenizer.fingerprint != b.tokenizer.fingerprint:
        return [a, b]
    # An export adds BOS where its base did not. That must not count as a change in the model.
    return [replace(each, adds_bos=a.adds_bos and b.adds_bos) for each in (a, b)]


def _prompt_alike(a: Prompting, b: Prompting) -> bool:
    """Returns whether a task would make the same requests of both models, and grade them alike."""
    ours, theirs = (
        (each.fingerprint, each.chat_template, each.special_tokens)
        for each in (a.tokenizer, b.tokenizer)
    )
    return ours == theirs and a == replace(b, tokenizer=a.tokenizer)


def _template_notes(source: ValidationTask, models: Models) -> tuple[str, ...]:
    if not source.uses_chat_template() or source.chat_template:
        return ()
    if models[0].tokenizer.chat_template != models[1].tokenizer.chat_template:
        return (OWN_TEMPLATES,)
    return tuple(model.template_note for model in models if model.borrows_template)
