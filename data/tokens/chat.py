"""Tokenises conversations through a chat template, and marks only the replies as targets.

A template returns one string, and does not say where the assistant's replies are in it. To find
them, the conversation is rendered again with marker characters around each reply. If the markers
cannot show the replies, the renderings before and after each assistant turn are compared instead.
The character offsets of each reply then decide which tokens are targets.
"""

import json
import re
from collections.abc import Sequence
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import numpy as np
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray

from ..config import Source
from ..errors import DataError, RecordError
from ..reading.conversations import Message
from .corpus import Role
from .tokenizer import Tokenizer

# Unicode keeps these noncharacters for a program's internal use.
_OPEN, _CLOSE, _LITERAL, _SPECIAL = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_RESERVED = re.compile("[\ufdd0-\ufdd3]")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class Reply(NamedTuple):
    """A reply's character offsets: `start:stop` is its text, and `stop:closed` ends the turn."""

    start: int
    stop: int
    closed: int


class Conversation(NamedTuple):
    text: str
    replies: list[Reply]
    utf8_bytes: int  # the size of the replies alone


def find_template(source: Source, tokenizer: Tokenizer) -> str | None:
    given = source.chat_template
    if given is None:
        return tokenizer.chat_template
    if not given or "{{" in given or "{%" in given:
        return given or None
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise DataError(
            f"chat_template is neither Jinja text nor a readable UTF-8 file ({error})"
        ) from None


class ChatEncoder:
    """Renders conversations with a chat template, and tokenises them.

    A conversation is tokenised in one piece, as at inference, yet a message that happens to spell a
    special token must stay ordinary text. So this copy of the tokenizer recognises a special token
    only under an alias: its spelling with `_SPECIAL` in front. Only the special tokens that the
    template itself writes are given that prefix.
    """

    def __init__(self, tokenizer: Tokenizer, template: str | None) -> None:
        self._tokenizer = tokenizer
        self._template = _compile(template) if template else None
        # A post-processor may trim the offsets of tokens that begin with a space.
        definition = json.loads(tokenizer.definition) | {"post_processor": None}
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True

        added = self._backend.get_added_tokens_decoder()
        specials = {i: token for i, token in sorted(added.items()) if token.special}
        self._backend.add_tokens(
            [
                tokenizers.AddedToken(
                    _SPECIAL + t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
                )
                for t in specials.values()
            ]
        )
        self._real_ids = np.arange(tokenizer.vocab_size + len(specials), dtype=np.uint32)
        for i, token in specials.items():
            self._real_ids[self._backend.token_to_id(_SPECIAL + token.content)] = i
        spellings = sorted((token.content for token in specials.values()), key=len, reverse=True)
        any_special = "|".join(map(re.escape, spellings)) or "(?!)"
        self._special = re.compile(any_special)
        self._marked_special = re.compile(f"({_LITERAL}?)({any_special})")
        self._end_of_turn = re.compile(rf"\s*{_SPECIAL}(?:{any_special})")

    def render(self, messages: list[Message], tools: Any = None) -> Conversation:
        if self._template is None:
            text, replies = _joined(messages)
        else:
            messages, tools = self._literal(messages), self._literal(tools)
            turns = [k for k, message in enumerate(messages) if _is_reply(message)]
            text = self._text(messages, tools)
            spans = self._by_marking(messages, tools, turns, text) if turns else []
            replies = self._by_prefix(messages, tools, turns, text) if spans is None else spans
        said = "".join(text[reply.start : reply.stop] for reply in replies).replace(_SPECIAL, "")
        return Conversation(text, replies, len(said.encode(errors="replace")))

    def encode(
        self, conversations: Sequence[Conversation]
    ) -> tuple[NDArray[np.uint32], list[int], NDArray[np.uint8]]:
        """Returns all the ids concatenated, each conversation's length, and each token's `Role`."""
        texts = [conversation.text for conversation in conversations]
        all_ids, all_roles = [], []
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        for conversation, encoding in zip(conversations, encodings, strict=True):
            ids = self._real_ids[np.array(encoding.ids, np.int64)]
            offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64)
            starts, stops = offsets[::2], offsets[1::2]
            roles = np.zeros(len(ids), np.uint8)
            for start, stop, closed in conversation.replies:
                if stop < closed:
                    roles[(stops > stop) & (starts < closed)] = Role.CLOSING
                if start < stop:
                    roles[(stops > start) & (starts < stop)] = Role.TEXT
            if self._template is None:
                ids = np.r_[self._tokenizer.bos_id, ids, self._tokenizer.eos_id].astype(np.uint32)
                roles = np.r_[Role.CONTEXT, roles, Role.CLOSING].astype(np.uint8)
            roles[:1] = Role.CONTEXT  # Nothing predicts the first token.
            all_ids.append(ids)
            all_roles.append(roles)
        return np.concatenate(all_ids), [len(ids) for ids in all_ids], np.concatenate(all_roles)

    def _literal(self, value: Any) -> Any:
        """Prefixes any special token spelled in `value` with `_LITERAL`, so that it stays text."""
        if isinstance(value, str):
            return self._special.sub(_LITERAL + r"\g<0>", _unreserved(value))
        if isinstance(value, dict):
            return {self._literal(key): self._literal(item) for key, item in value.items()}
        return [self._literal(item) for item in value] if isinstance(value, list) else value

    def _text(self, messages: list[Message], tools: Any, *, prompt: bool = False) -> str:
        assert self._template is not None
        variables = self._tokenizer.special_tokens
        try:
            text = self._template.render(
                variables, messages=messages, tools=tools, add_generation_prompt=prompt
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RecordError(f"the chat template refuses this conversation: {error}") from None
        return self._marked_special.sub(lambda m: m[2] if m[1] else _SPECIAL + m[2], text)

    def _by_marking(
        self, messages: list[Message], tools: Any, turns: list[int], text: str
    ) -> list[Reply] | None:
        """Locates the replies by rendering the conversation again with marks around each one.

        Returns None if the marks cannot show where the replies are.
        """
        if any(messages[k].keys() - {"role", "content", "name", "weight"} for k in turns):
            return None  # Tool calls and reasoning are part of a reply, but not of its content.
        for trims in (False, True):
            marked = messages.copy()
            for k in turns:
                content = messages[k]["content"].strip() if trims else messages[k]["content"]
                marked[k] = messages[k] | {"content": _OPEN + content + _CLOSE}
            shown = self._text(marked, tools)
            marks = list(re.finditer(f"[{_OPEN}{_CLOSE}]", shown))
            if [mark[0] for mark in marks] != [_OPEN, _CLOSE] * len(turns):
                return None
            if shown.replace(_OPEN, "").replace(_CLOSE, "") == text:
                break
        else:
            return None
        places = [mark.start() - before for before, mark in enumerate(marks)]
        replies = []
        for start, stop in zip(places[::2], places[1::2], strict=True):
            if special := self._end_of_turn.match(text, stop):
                closed = special.end()
            else:  # No special token ends the turn, so match the text that follows a final reply.
                ending = self._text(marked[: turns[-1] + 1], tools).rpartition(_CLOSE)[2]
                ending = ending.rstrip() or ending
                while not text.startswith(ending, stop):
                    ending = ending[:-1]
                closed = stop + len(ending)
            replies.append(Reply(start, stop, closed))
        return replies

    def _by_prefix(
        self, messages: list[Message], tools: Any, turns: list[int], text: str
    ) -> list[Reply]:
        """Locates each reply as the text that its turn adds to the rendered prompt before it."""
        replies = []
        for k in turns:
            before = self._text(messages[:k], tools, prompt=True)
            through = self._text(messages[: k + 1], tools).rstrip()
            if not (through.startswith(before) and text.startswith(through)):
                raise RecordError(
                    f"the chat template rewrites message {k + 1} or those before it as the "
                    "conversation goes on, so the reply cannot be located; set chat_template "
                    "to one that only appends"
                )
            last = through.rfind(_SPECIAL, len(before))
            ends_turn = last >= 0 and self._end_of_turn.fullmatch(through, last)
            replies.append(Reply(len(before), last if ends_turn else len(through), len(through)))
        return replies


def _is_reply(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def _unreserved(text: str) -> str:
    if found := _RESERVED.search(text):
        raise RecordError(f"a message holds the noncharacter U+{ord(found[0]):04X}; remove it")
    return text


def _joined(messages: list[Message]) -> tuple[str, list[Reply]]:
    if [message["role"] for message in messages] != ["user", "assistant"]:
        raise RecordError("these messages need a chat template; set chat_template")
    prompt, completion = (_unreserved(message["content"]) for message in messages)
    text = prompt + completion
    return text, [Reply(len(prompt), len(text), len(text))]


def _compile(template: str) -> jinja2.Template:
    """Compiles a chat template with the Jinja settings and helpers that transformers provides."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
        return text.replace("\\ufdd2", _LITERAL)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    # The date is fixed, because today's date would change a set's tokens every day.
    environment.globals["strftime_now"] = date(2025, 1, 1).strftime
    # Locating replies does not need `{% generation %}` tags, so they become a no-op `if`.
    untagged = _GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if 1") + m[3], template)
    try:
        return environment.from_string(untagged)
    except jinja2.TemplateSyntaxError as error:
        raise DataError(f"line {error.lineno} of the chat template: {error.message}") from None
