"""What the rest of the trainer knows of a task: its requests, its metrics and how to grade."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...data.tokens.tokenizer import Tokenizer
from ..inference.requests import Continuation, Likelihood, Prompt


@dataclass(frozen=True)
class Prompting:
    """How a model's prompts are written and where its answers end."""

    tokenizer: Tokenizer  # with the chat template that the model is prompted with, if any
    seq_len: int
    vocab_size: int  # the rows of the model's embedding
    adds_bos: bool  # whether BOS is put before a prompt that lacks it, by default
    stop_ids: tuple[int, ...]
    seed: int  # for answers that are sampled

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text in which `stop_texts` are looked for. Special tokens are spelled out."""
        return self.tokenizer.decode(tokens)


@dataclass(frozen=True)
class Question:
    excerpt: str  # the question as it is asked, without few-shot examples, shortened if long
    expected: str | None  # the right answer, as text
    file: str | None = None
    line: int | None = None
    was_cut: bool = False  # whether any of its requests was cut to fit `seq_len`


@dataclass(frozen=True)
class Metric:
    name: str  # such as `acc`, `exact_match,strict-match` or, in a group, `mmlu_anatomy/acc`
    higher_is_better: bool
    is_mean: bool  # whether it is a mean over questions, and so can be paired
    questions: Sequence[Question]
    # Of the questions, their requests' tokens and the grading, but not of the recipe's name for it.
    fingerprint: str


@dataclass(frozen=True, eq=False)
class Grade:
    """One metric's result."""

    value: float
    stderr: float | None  # as the harness reports it
    # One for each question, whose plain mean is `value`. None if the metric is no mean.
    per_question: NDArray[np.float64] | None
    answers: Sequence[str | None]  # what the model chose or wrote for each question
    written: Sequence[str | None]  # its whole answer, where a filter kept only a part


# Takes a likelihood for each continuation, and the new tokens for each prompt.
Grader = Callable[[Sequence[Likelihood], Sequence[Sequence[int]]], Mapping[str, Grade]]


@dataclass(frozen=True, eq=False)
class Task:
    """One entry of `validation.tasks`. A group of the harness is one `Task` with many metrics."""

    continuations: Sequence[Continuation]
    prompts: Sequence[Prompt]
    metrics: Sequence[Metric]
    watched: str  # the name of the metric that a rule on the whole task watches
    grade: Grader  # gives every metric's result, by name
