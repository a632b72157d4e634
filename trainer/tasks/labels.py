"""The rules for a question's choices, and for the label that names the right one."""

import re
from collections.abc import Iterable, Sequence

from ...data.errors import RecordError
from ...data.reading.records import describe

BY_TEXT = "\"{{(CHOICES | map('string') | list).index(LABEL | string)}}\", with your fields' names"
_INDEX = re.compile(r"\s*\d+(\.0*)?([eE]\+?0+)?\s*")  # also as pandas and spreadsheets write it
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+\s*")


def checked_choices(choices: object) -> list[str]:
    """Returns the choices as texts."""
    if not isinstance(choices, list | tuple):
        raise RecordError(
            f'doc_to_choice gives {describe(choices)}, not a list; write it as ["a", "b"], '
            "or make the list in a template, as in \"{{options.split('|')}}\""
        )
    if len(choices) < 2:
        raise RecordError(f"doc_to_choice gives {choices!r:.80}, but a question needs two choices")
    for number, choice in enumerate(choices, 1):
        if choice is None or not str(choice).strip():
            raise RecordError(
                f"choice {number} is empty; fill it in, or leave such choices out, as in "
                '"{{[a, b, c] | select | list}}"'
            )
        if isinstance(choice, bool) or not isinstance(choice, str | int | float):
            raise RecordError(
                f"choice {number} is {describe(choice)}, not text; put it in quotes, "
                "as YAML needs for yes and no"
            )
    return [str(choice) for choice in choices]


def checked_label(label: object, choices: Sequence[str], key: str) -> int:
    """Returns the index of the choice that a label names, by its index or by its text."""
    if isinstance(label, str) and label in choices:
        return choices.index(label)
    has_numbers = any(_NUMBER.fullmatch(choice) for choice in choices)
    if isinstance(label, str) and _INDEX.fullmatch(label) and not has_numbers:
        label = float(label)
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if isinstance(label, int) and 0 <= label < len(choices):
        return int(label)
    if str(label) in choices:
        advice = f"a number is read as an index, so for a choice's text write {BY_TEXT}"
    elif label == len(choices):
        advice = 'indices count from 0, so if these count from 1, write "{{label - 1}}"'
    elif isinstance(label, str) and len(label) == 1 and label.isalpha():
        letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[: len(choices)]
        letters = letters if label.isupper() else letters.lower()
        advice = f"for letters, write \"{{{{'{letters}'.index(label)}}}}\""
    else:
        advice = "give a choice's index from 0, or its exact text"
    raise RecordError(
        f"{key} gives {label!r:.60}, which names none of the {len(choices)} choices "
        f"{list(choices)!r:.120}; {advice}"
    )


def is_ambiguous(labelled: Iterable[tuple[object, Sequence[str]]]) -> bool:
    """Whether labels that are read as indices could all be texts, with other right answers."""
    differs = False
    for label, choices in labelled:
        if not isinstance(label, int) or str(label) not in choices:
            return False
        differs |= choices[label] != str(label)
    return differs
