"""Reads a source as the first release did, for the runs that were begun under it.

Such a run must resume on the same tokens and targets, even where they were wrong. Only the
reading of conversations, and of what stands above a table's header, has changed. Never improve it.
"""

import json
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..config import Source
from ..errors import DataError, RecordError
from ..reading.files import DataFile
from ..reading.messages import Message
from ..reading.readers import read_records
from ..reading.records import Fields, candidate_fields, field, from_json_cell, has_field
from .chat.replies import Reply
from .chat.template import CLOSE, OPEN, SPECIAL, ChatTemplate, refuse_reserved
from .corpus import Corpus
from .documents import Document, DocumentReader
from .sources import read_corpus
from .tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_REFUSED = "the first release did not read this"  # never shown: the present reading takes over


def open_as_released(
    source: Source,
    tokenizer: Tokenizer,
    *,
    label: str,
    cache_dir: Path | None = None,
    vocab_size: int | None = None,
    progress: Callable[[int], None] | None = None,
    reader: type[DocumentReader] | None = None,
) -> tuple[Corpus, str | None]:
    """Returns the corpus as the release read it, and what a new run would do differently.

    The second is a clause to follow "a new run would", or None where the two readings agree. A
    source that the release refused is read in the present way. `reader` is for a later release
    than the first.
    """
    difference: str | None
    arguments = (source, tokenizer, label, cache_dir, vocab_size, progress)
    try:
        old, warnings = read_corpus(reader or _ReleasedReader, *arguments)
        old = replace(old, in_one_piece=True)
    except DataError:
        old = None
    try:
        new, new_warnings = read_corpus(DocumentReader, *arguments)
        new = replace(new, in_one_piece=True)
    except DataError as error:
        if old is None:
            raise
        corpus, difference = old, f"refuse it ({str(error).removeprefix(f'{label}: ')})"
    else:
        if old is None or old.fingerprint == new.fingerprint:
            corpus, warnings, difference = new, new_warnings, None
        else:
            corpus, difference = old, _difference(old, new)
    for warning in warnings:
        logger.warning(warning)
    return corpus, difference


def _difference(old: Corpus, new: Corpus) -> str:
    clause = f"read its {'conversations' if new.is_chat else 'documents'} differently"
    if len(old) == len(new):
        sizes = ("length", "targets", "utf8_bytes")
        changed = np.flatnonzero(np.any([old.index[s] != new.index[s] for s in sizes], axis=0))
        if len(changed):
            clause += f" (the first is {old.place(changed[0])})"
    before, now = ((int(c.index["length"].sum()), c.total_targets) for c in (old, new))
    if before == now:
        return clause
    return (
        f"{clause}, as {now[0]:,} tokens with {now[1]:,} targets in place of {before[0]:,} with "
        f"{before[1]:,}"
    )


class ReaderOfText(DocumentReader):
    """Drops a conversation's images with a warning, and knows nothing of a processor."""

    def __init__(self, files: list[DataFile], source: Source, tokenizer: Tokenizer) -> None:
        super().__init__(files, source, tokenizer)
        if self.is_chat and source.chat_template is None:
            self.template = tokenizer.own_template  # never the processor's
        if self.fields.messages and self.template is None:
            raise DataError(_REFUSED)

    def read_images(self) -> None:
        pass


class _ReleasedReader(ReaderOfText):
    def __init__(self, files: list[DataFile], source: Source, tokenizer: Tokenizer) -> None:
        super().__init__(files, source, tokenizer)
        if source.special_tokens or isinstance(source.prompt_field or source.text_field, tuple):
            raise DataError(_REFUSED)
        if not (self.is_chat or any(map(self._had_another_header, files))):
            raise DataError(_REFUSED)  # to save tokenising the same text twice

    def _had_another_header(self, file: DataFile) -> bool:
        readings = self.records(file), super().records(file)
        is_table = file.format in ("csv", "tsv")
        return is_table and next(readings[0], None) != next(readings[1], None)

    def choose(self, record: Any) -> Fields:
        candidates = candidate_fields(self.source)
        if len(candidates) > 1:
            candidates.pop()  # Alpaca's
        present = [f for f in candidates if all(has_field(record, name) for name in f.names)]
        if present[1:] and present[0].text:
            raise RecordError(_REFUSED)
        return (present or candidates)[0]

    def records(self, file: DataFile) -> Iterator[tuple[int, Any]]:
        return read_records(file, self.source, [*self.columns, "tools"], skip_titles=False)

    def document(self, record: Any) -> Document | None:
        if not self.is_chat:
            return super().document(record)
        if not (messages := _messages_of(record, self.fields)):
            return None
        tools = from_json_cell(record.get("tools")) or None
        content = refuse_reserved(json.dumps([messages, tools], ensure_ascii=False, default=str))
        if self.template is None:
            if [message["role"] for message in messages] != ["user", "assistant"]:
                raise RecordError(_REFUSED)
            prompt, text = messages[0]["content"], "".join(m["content"] for m in messages)
            return Document(text, content, [Reply(len(prompt), len(prompt), len(text), len(text))])
        messages, variables = self._jinja.escape([messages, {"tools": tools}])

        def render(messages: list[Message], prompt: bool = False) -> str:
            return self._jinja.render(messages, variables, prompt=prompt)

        text = render(messages)
        turns = [
            k for k, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0
        ]
        replies = self._by_marking(render, messages, turns, text) if turns else []
        if replies is None:
            replies = [self._by_prefix(render, messages, k, text) for k in turns]
        return Document(text, content, replies)

    @cached_property
    def _jinja(self) -> ChatTemplate:
        assert self.template is not None
        return ChatTemplate(self.template, self.tokenizer)

    @cached_property
    def _end_of_turn(self) -> re.Pattern[str]:
        return re.compile(rf"\s*{self._jinja.special_token}")

    def _by_marking(
        self, render: Callable[..., str], messages: list[Message], turns: list[int], text: str
    ) -> list[Reply] | None:
        """Locates the replies by marks around their contents, or returns None if that fails."""
        if any(messages[k].keys() - {"role", "content", "name", "weight"} for k in turns):
            return None
        for trims in (False, True):
            marked = messages.copy()
            for k in turns:
                content = messages[k]["content"].strip() if trims else messages[k]["content"]
                marked[k] = messages[k] | {"content": OPEN + content + CLOSE}
            shown = render(marked)
            marks = list(re.finditer(f"[{OPEN}{CLOSE}]", shown))
            if [mark[0] for mark in marks] != [OPEN, CLOSE] * len(turns):
                return None
            if shown.replace(OPEN, "").replace(CLOSE, "") == text:
                break
        else:
            return None
        places = [mark.start() - before for before, mark in enumerate(marks)]
        replies = []
        for start, stop in zip(places[::2], places[1::2], strict=True):
            if special := self._end_of_turn.match(text, stop):
                closed = special.end()
            else:
                ending = render(marked[: turns[-1] + 1]).rpartition(CLOSE)[2]
                ending = ending.rstrip() or ending
                while not text.startswith(ending, stop):
                    ending = ending[:-1]
                closed = stop + len(ending)
            replies.append(Reply(start, start, stop, closed))
        return replies

    def _by_prefix(
        self, render: Callable[..., str], messages: list[Message], k: int, text: str
    ) -> Reply:
        """Locates a reply as the text that its turn adds to the rendered prompt before it."""
        before, through = render(messages[:k], prompt=True), render(messages[: k + 1]).rstrip()
        if not (through.startswith(before) and text.startswith(through)):
            raise RecordError(_REFUSED)
        last = through.rfind(SPECIAL, len(before))
        ends_turn = last >= 0 and self._end_of_turn.fullmatch(through, last)
        return Reply(len(before), len(before), last if ends_turn else len(through), len(through))


def _messages_of(record: Any, fields: Fields) -> list[Message]:
    if record is None:
        return []
    if fields.messages:
        return _messages(from_json_cell(field(record, fields.messages, "messages_field")) or [])
    prompt = field(record, fields.prompt[0], "prompt_field")
    completion = field(record, fields.completion, "completion_field")
    if completion in (None, "", []):
        return []
    if prompt is None or isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    context = [m | {"weight": 0} if m["role"] == "assistant" else m for m in _messages(prompt)]
    return context + _messages(completion)


def _messages(value: Any) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RecordError(_REFUSED)
    return [_message(item) for item in value]


def _message(item: dict[str, Any]) -> Message:
    message = {key.casefold(): value for key, value in item.items() if value is not None}
    role = str(message.pop("role", None) or message.pop("from", None)).strip().casefold()
    role = _ROLES.get(role, role)
    has_body = {"content", "value", "tool_calls"} & {key.casefold() for key in item}
    content = message.pop("content", None) or message.pop("value", "")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if role not in _KNOWN_ROLES or not has_body or not isinstance(content, str):
        raise RecordError(_REFUSED)
    return {"role": role, "content": content, **message}
