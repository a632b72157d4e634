"""Checks each question of a user's own task, where the harness would go wrong without a word.

It scores a label that names no choice as a wrong answer, writes a missing value as "None", takes a
misspelt field's name for the text itself, and judges every document's shape by the first.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jinja2
import lm_eval.utils

from ...data.errors import DataError, RecordError
from ...data.reading.records import describe, optional_field, quoted
from ..errors import did_you_mean
from .config import Options
from .harness_task import HarnessTask
from .isolation import replaced
from .labels import BY_TEXT, checked_choices, checked_label, is_ambiguous
from .templates import NullValueError, fields_in, is_field_name, only_field, sandbox


class QuestionError(RecordError):
    """A problem with one document, which may be an example and not the question being asked."""

    def __init__(self, message: str, doc: Options) -> None:
        super().__init__(message)
        self.doc = doc


class CheckedTask(HarnessTask):
    def doc_to_text(self, doc: Options, doc_to_text: object = None) -> Any:
        text = self._value("doc_to_text", super().doc_to_text, doc, doc_to_text)
        if isinstance(text, int) and self._choices_are_contexts:
            return self._label(text, doc, "doc_to_text")
        return self._as_text(text, doc, "doc_to_text")

    def doc_to_choice(self, doc: Options, doc_to_choice: object = None) -> list[str]:
        choices = self._value("doc_to_choice", super().doc_to_choice, doc, doc_to_choice)
        try:
            return checked_choices(choices)
        except RecordError as error:
            raise QuestionError(str(error), doc) from None

    def doc_to_target(self, doc: Options, doc_to_target: object = None) -> Any:
        target = self._target(doc, doc_to_target)
        if doc_to_target not in (None, self.config.doc_to_target):
            return target  # An example's answer may be any text, such as a worked solution.
        if self._choices_are_contexts or self.OUTPUT_TYPE.startswith("loglikelihood"):
            return self._as_text(target, doc, "doc_to_target")
        targets = target if isinstance(target, list) else [target]
        if not targets:
            raise QuestionError("doc_to_target gives an empty list; give the right answer", doc)
        if self.config.doc_to_choice is None:
            targets = [self._as_text(each, doc, "doc_to_target") for each in targets]
        else:
            if self._labels_are_texts:  # The harness would take the answer "2" for an index.
                choices = self.doc_to_choice(doc)
                targets = [str(each) if str(each) in choices else each for each in targets]
            targets = [self._label(each, doc, "doc_to_target") for each in targets]
        return targets if self._has_several_targets else targets[0]

    def check_questions(self) -> None:
        """Checks those past the `limit` too, where labels that count from 1 may first show."""
        docs = list(self.task_docs)
        for doc in docs:
            self.doc_to_text(doc)
            self.doc_to_target(doc)
        field = only_field(self.config.doc_to_target)
        if field and self.config.doc_to_choice is not None and not self._choices_are_contexts:
            labelled = ((self._target(doc), self.doc_to_choice(doc)) for doc in docs)
            if is_ambiguous(labelled):
                raise DataError(
                    f"every {quoted(field)} is both an index and the text of one of its choices; "
                    f'for the index, write doc_to_target: "{{{{{field} | int}}}}", and for the '
                    f"text, {BY_TEXT}"
                )

    def doubts(self) -> Iterator[str]:
        """Yields a warning for each thing that is allowed, but is more often a slip."""
        docs, listed = list(self.task_docs), self.config.doc_to_choice
        if listed is None or self._choices_are_contexts:
            return
        unseen = isinstance(listed, list) and {*listed}.isdisjoint(
            fields_in(self.config.doc_to_text)
        )
        if unseen and all(choice in docs[0] for choice in listed):
            names = ", ".join(choice.replace(" ", "_") for choice in listed)
            yield (
                "the choices are the names of fields, and not their values; for the values, write "
                f'doc_to_choice: "{{{{[{names}]}}}}"'
            )
        field, labels = only_field(self.config.doc_to_target), map(self._target, docs)
        if field and all(isinstance(label, int) and label > 0 for label in labels):
            yield (
                f"no {quoted(field)} is 0, the first choice; if they count from 1, write "
                f'doc_to_target: "{{{{{field} - 1}}}}"'
            )

    @cached_property
    def _choices_are_contexts(self) -> bool:
        """Whether `doc_to_text` gives an index, as in Winogrande, and is not just numeric text."""
        raw = super().doc_to_text
        return self.config.doc_to_choice is not None and all(
            isinstance(self._value("doc_to_text", raw, doc), int) for doc in self.task_docs
        )

    @cached_property
    def _labels_are_texts(self) -> bool:
        return any(
            isinstance(label := self._target(doc), str) and label in self.doc_to_choice(doc)
            for doc in self.task_docs
        )

    @cached_property
    def _has_several_targets(self) -> bool:
        return any(isinstance(self._target(doc), list) for doc in self.task_docs)

    def _target(self, doc: Options, template: object = None) -> Any:
        target = self._value("doc_to_target", super().doc_to_target, doc, template)
        field = only_field(self.config.doc_to_target if template is None else template)
        if (
            field
            and isinstance(target, list)
            and isinstance(text := optional_field(doc, field), str)
        ):
            # The harness reads any text in brackets as a list, even the answer "[1, 2]".
            has_choices = self.config.doc_to_choice is not None
            if has_choices and text not in self.doc_to_choice(doc):
                return target
            if has_choices or not (target and all(isinstance(each, str) for each in target)):
                return text
        return target

    def _label(self, label: object, doc: Options, key: str) -> int:
        choices = self.doc_to_choice(doc)
        try:
            return checked_label(label, choices, key)
        except RecordError as error:
            raise QuestionError(str(error), doc) from None

    def _as_text(self, value: object, doc: Options, key: str) -> str:
        if isinstance(value, list | dict | bytes | None):
            raise QuestionError(f"{key} gives {describe(value)}, not text", doc)
        return str(value)

    def _value(
        self, key: str, read: Callable[..., Any], doc: Options, template: object = None
    ) -> Any:
        """Returns what the harness makes of a template or a field's name, if that is a value."""
        template = self.config[key] if template is None else template
        listed = self.config.doc_to_choice if isinstance(self.config.doc_to_choice, list) else ()
        if is_field_name(template) and template not in doc and template not in listed:
            raise QuestionError(_no_field(key, str(template), doc), doc)
        try:
            with replaced(lm_eval.utils, "env", sandbox(refuses_null=True)):
                if (value := read(doc, template)) is None:
                    raise NullValueError
        except Exception as error:  # A template is a program, and may fail in any way.
            raise QuestionError(_explained(error, key, template, doc), doc) from None
        return value


def _explained(error: Exception, key: str, template: object, doc: Options) -> str:
    names = fields_in(template)
    if isinstance(error, jinja2.exceptions.SecurityError):
        return f"{key} reaches for Python's internals, which a template may not ({error})"
    if missing := [name for name in names if name not in doc]:
        return _no_field(key, missing[0], doc)
    if null := [name for name in names if doc[name] is None]:
        return f"{key} uses the field {quoted(null[0])}, which is missing or null here; add it"
    if isinstance(error, NullValueError):
        return f"{key} gives null; give every question a value"
    if key == "doc_to_choice" and isinstance(error, SyntaxError | ValueError):
        return (
            'doc_to_choice does not give a list; write the choices as ["a", "b"], or make the '
            'list in the template, as in "{{options.split(\'|\')}}" or "{{[a, b]}}"'
        )
    values = "".join(f", where {name} is {doc[name]!r:.40}" for name in names if len(names) == 1)
    return f"{key} fails ({type(error).__name__}: {error}){values}; correct it, or this question"


def _no_field(key: str, name: str, doc: Options) -> str:
    found = ", ".join(quoted(str(each)) for each in list(doc)[:30])
    hint = did_you_mean(name, map(str, doc)) or "; correct it, or add the field"
    return f"{key} uses the field {quoted(name)}, but the fields are {found}{hint}"
