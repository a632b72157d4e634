"""The part of `heldout check` that shows each task's first request as the model will see it."""

from collections.abc import Iterable, Sequence

from ..errors import listed
from ..tasks.task import Task
from ..tracking.console import Console
from ..validation.evaluator import FixedSet
from ..validation.task_sets import TaskSet
from .check_samples import CLOSE, OPEN, visible

_MOST_CHARACTERS = 600


def tasks_of(sets: Iterable[FixedSet]) -> list[TaskSet]:
    """Returns one set for each task: that of the metric which its rules watch."""
    return [entry for entry in sets if isinstance(entry, TaskSet) and entry.alias]


def task_tokens(task: Task) -> int:
    """Counts a round's tokens, with each shared context once and each answer at its longest."""
    contexts = {request.context.tobytes(): len(request.context) for request in task.continuations}
    continued = sum(len(request.tokens) for request in task.continuations)
    generated = sum(len(prompt.tokens) + prompt.max_new_tokens for prompt in task.prompts)
    return sum(contexts.values()) + continued + generated


def show_tasks(sets: Sequence[FixedSet], console: Console) -> None:
    if tasks := tasks_of(sets):
        legend = f"First requests, with the first choice or the answer between {OPEN} and {CLOSE}:"
        console.say(legend, "bold")
    for entry in tasks:
        task, decode = entry.task, entry.prompting.tokenizer.decode
        metrics = listed([metric.name for metric in task.metrics])
        heading = f"{entry.task_name} ({metrics}; a rule would watch {entry.name})"
        console.say(visible(heading), "cyan")
        if task.continuations:
            context, answer = task.continuations[0].context, decode(task.continuations[0].tokens)
        else:
            context, answer = task.prompts[0].tokens, "…"
        console.say(f"  {_short(decode(context))}{OPEN}{_short(answer)}{CLOSE}")
        if (expected := task.metrics[0].questions[0].expected) is not None:
            console.say(f"  The right answer: {_short(expected)}")


def _short(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return visible(text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} … {text[-half:]}")
