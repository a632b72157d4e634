"""Has the harness write each question's requests as text, and encodes them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ...data.errors import DataError, RecordError
from ..inference.requests import Continuation, Likelihood, Prompt
from .answers import graded_text, seed_of
from .config import Options, TaskSource
from .encoding import Messages, PromptEncoder, open_template, render_chat
from .generation import read_generation_kwargs
from .task import Prompting, Question

_LONGEST_EXCERPT = 400

# Gives an instance's responses, as the harness's model would, from the answers to all requests.
Responder = Callable[[Sequence[Likelihood], Sequence[Sequence[int]]], list[Any]]


@dataclass
class AskedQuestion:
    doc: Options
    question: Question
    choices: list[str] | None
    target: object
    instances: list[Instance]
    responders: list[Responder]  # one for each instance
    requests: list[Continuation | Prompt] = field(default_factory=list)


class Asker:
    """Collects the requests of one entry of the recipe, over all of its tasks."""

    def __init__(self, source: TaskSource, prompting: Prompting) -> None:
        self._source, self._prompting = source, prompting
        self._encoder = PromptEncoder(prompting, source.add_bos_token)
        self._template = (
            open_template(source.chat_template, prompting) if source.uses_chat_template() else None
        )
        self.continuations: list[Continuation] = []
        self.prompts: list[Prompt] = []
        self.dropped_system_prompt = False

    def ask_all(self, task: Any) -> list[AskedQuestion]:
        docs, limit = task.eval_docs, self._source.limit or math.inf
        count = math.ceil(len(docs) * limit if limit < 1 else min(limit, len(docs)))
        asked = []
        for index, doc in enumerate(islice(docs, count)):
            try:
                asked.append(self._ask(task, doc, index))
            except DataError:
                raise
            except Exception as error:  # A task's templates and code may fail in any way.
                raise DataError(located(error, doc, index)) from None
        if not asked:
            raise DataError("it has no questions; check its split")
        return asked

    def _ask(self, task: Any, doc: Options, index: int) -> AskedQuestion:
        chat = {
            "apply_chat_template": self._template is not None,
            "chat_template": self._render if self._template else None,
        }
        context = task.fewshot_context(
            doc,
            num_fewshot=task.config.num_fewshot or 0,
            system_instruction=self._source.system_instruction,
            fewshot_as_multiturn=self._source.fewshot_as_multiturn is not False,
            gen_prefix=task.doc_to_prefix(doc),
            **chat,
        )
        metadata = (task.config.task, index, task.config.repeats)
        made = task.construct_requests(doc=doc, ctx=context, metadata=metadata, **chat)
        instances = sorted(made if isinstance(made, list) else [made], key=lambda each: each.idx)
        first_continuation, first_prompt = len(self.continuations), len(self.prompts)
        pairs = [each.args for each in instances if each.request_type == "loglikelihood"]
        encoded, was_cut = self._encoder.continuations(pairs)
        remaining, responders = iter(encoded), []
        for instance in instances:
            if instance.request_type == "loglikelihood":
                responders.append(self._likelihood(next(remaining), instance))
            elif instance.request_type == "loglikelihood_rolling":
                responders.append(self._rolling(instance))
            else:
                responder, is_cut = self._generation(instance)
                responders.append(responder)
                was_cut |= is_cut
        has_choices = task.config.doc_to_choice is not None
        choices, target = task.doc_to_choice(doc) if has_choices else None, task.doc_to_target(doc)
        text, expected = _shown(task, task.doc_to_text(doc), choices, target)
        place = getattr(doc, "file", None), getattr(doc, "line", None)
        return AskedQuestion(
            doc,
            Question(_shortened(text), expected and _shortened(expected), *place, was_cut),
            choices,
            [task.doc_to_text(doc), target] if getattr(task, "multiple_input", 0) else target,
            instances,
            responders,
            [*self.continuations[first_continuation:], *self.prompts[first_prompt:]],
        )

    def _likelihood(self, request: Continuation, instance: Instance) -> Responder:
        at = len(self.continuations)
        self.continuations.append(request)
        return lambda likelihoods, _: [tuple(likelihoods[at])] * instance.repeats

    def _rolling(self, instance: Instance) -> Responder:
        (tokens,) = self._encoder.encode(instance.args)
        prefix, start = int(self._encoder.prefix[0]), len(self.continuations)
        for window in get_rolling_token_windows(
            tokens.tolist(), prefix, self._prompting.seq_len, 1
        ):
            context, targets = (np.array(part, np.int32) for part in make_disjoint_window(window))
            self.continuations.append(Continuation(context, targets))
        windows = range(start, len(self.continuations))
        return lambda likelihoods, _: (
            [sum(likelihoods[at].log_probability for at in windows)] * instance.repeats
        )

    def _generation(self, instance: Instance) -> tuple[Responder, bool]:
        prompting, think_end = self._prompting, self._source.think_end_token
        text, given = instance.args
        kwargs = read_generation_kwargs(given, prompting.seq_len)
        eos = prompting.tokenizer.special_tokens["eos_token"]
        stops = tuple(dict.fromkeys(stop for stop in (*kwargs.until, eos) if stop))
        whole, decoding = self._encoder.prompt(text), kwargs.decoding()
        tokens = whole[kwargs.max_gen_toks - prompting.seq_len :]
        # Greedy repeats would all be the same, so one answer serves for them.
        seeds = [0]
        if decoding.temperature:
            place = instance.doc_id, instance.idx, tokens.tolist()
            seeds = [seed_of(prompting, *place, repeat) for repeat in range(instance.repeats)]
        draws = range(len(self.prompts), len(self.prompts) + len(seeds))
        self.prompts += [
            Prompt(tokens, kwargs.max_gen_toks, prompting.stop_ids, stops, decoding, seed)
            for seed in seeds
        ]

        def respond(_: Sequence[Likelihood], answers: Sequence[Sequence[int]]) -> list[str]:
            texts = [graded_text(answers[at], prompting, stops, think_end) for at in draws]
            return texts * (int(instance.repeats) // len(texts))

        return respond, len(tokens) < len(whole)

    def _render(self, messages: Messages, add_generation_prompt: bool = True) -> str:
        assert self._template is not None
        try:
            return render_chat(self._template, messages, opens_reply=add_generation_prompt)
        except RecordError:
            # Some templates refuse a system message, and the harness then asks without it.
            rest = [message for message in messages if message["role"] != "system"]
            text = render_chat(self._template, rest, opens_reply=add_generation_prompt)
            self.dropped_system_prompt = True
            return text


def located(error: Exception, doc: Options | None = None, index: int | None = None) -> str:
    """Returns an error's message, after the place of the document that caused it."""
    culprit = getattr(error, "doc", doc)
    is_ours = isinstance(error, RecordError | DataError)
    message = str(error) if is_ours else f"{type(error).__name__}: {error}"
    if getattr(culprit, "file", None):
        return f"{culprit.file}:{culprit.line}: {message}"  # type: ignore[union-attr]
    if index is not None and culprit is doc:
        return f"question {index + 1}: {message}"
    return f"in {culprit!r:.160}: {message}" if isinstance(culprit, dict) else message


def _shown(task: Any, text: Any, choices: list[str] | None, target: Any) -> tuple[str, str | None]:
    """Returns a question and its right answer, as a reader would want to see them."""
    if getattr(task, "multiple_input", 0):
        text, target = f"… {target}", text
    if task.OUTPUT_TYPE == "loglikelihood_rolling":
        return str(target), None
    answers = [
        choices[each] if choices and isinstance(each, int) and 0 <= each < len(choices) else each
        for each in (target if isinstance(target, list) else [target])
    ]
    return str(text) or " / ".join(map(str, choices or ())), " / ".join(map(str, answers))


def _shortened(text: str) -> str:
    """Keeps both ends, since a long passage usually comes before its question."""
    half = _LONGEST_EXCERPT // 2
    return text if len(text) <= _LONGEST_EXCERPT else f"{text[: half - 3]} … {text[-half:]}"
