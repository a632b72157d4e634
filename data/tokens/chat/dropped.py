"""Finds what a template leaves out of a conversation, from the text that it rendered."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ...errors import Notice, RecordError
from ...reading.messages import Message, function_of
from ...reading.records import quoted, strings_in
from ...reading.unread import is_metadata
from .marks import MarkedText, Piece
from .template import ChatTemplate

_WORD = re.compile(r"\w+")
_TAG = re.compile(r"<[^<>\s]+>")
_READ_KEYS = {"role", "content", "reasoning_content", "tool_calls", "weight"}
_ADVICE = "to keep it, set chat_template to one that renders it"
_UNTRAINED = f"that reply is left out of the targets; {_ADVICE}"


def dropped_pieces(marked: MarkedText) -> tuple[list[Notice], set[int]]:
    """Returns notices of the dropped texts and calls, and the replies that are not worth training.

    Those have lost a call or all that they said, and would teach the model to stop too early.
    """
    notices, spoiled = [], set()
    for turn, numbers in enumerate(marked.numbers):
        role = marked.messages[turn]["role"]
        lost = [(marked.pieces[n], part) for n in numbers if (part := _lost_part(marked, n))]
        is_silent = sum(part == "all" for _, part in lost) == len(numbers)
        if lost and (is_silent or any(piece.key == "tool_calls" for piece, _ in lost)):
            spoiled.add(turn)
        for piece, part in lost:
            advice = _UNTRAINED if turn in spoiled and role == "assistant" else _ADVICE
            name = _name(piece, role, is_silent)
            what = name if part == "all" else f"part of {name}"
            notices.append(Notice(f"the chat template drops {what}", advice))
    return notices, spoiled


def _name(piece: Piece, role: str, is_whole_message: bool) -> str:
    if piece.key == "tool_calls":
        return "a tool call (tool_calls)"
    if piece.key == "reasoning_content":
        return "a reply's reasoning (reasoning_content)"
    message = f'a message with the role "{role}"'
    return message if is_whole_message else f"the text of {message}"


def _lost_part(marked: MarkedText, n: int) -> str | None:
    piece, text = marked.pieces[n], marked.text
    value, can_be_marked = piece.value, True
    if piece.key == "tool_calls":
        function = function_of(value)
        value = [function["name"], function["arguments"]] if function else value
        can_be_marked = function is not None
    if not (marked.has_marks and can_be_marked):
        return None if _has_words(text, value) else "all"
    if (at := marked.places.get(n)) is None:
        return "all"
    start, stop = marked.between_others(piece.turn, at)
    if piece.key != "tool_calls":
        stop = at + len(piece.rest)
    return None if _has_words(text[start:stop], value) else "some"


def _has_words(text: str, value: Any) -> bool:
    """Templates may trim, escape or rearrange a text, so only its words are looked for."""
    changed = [string for string in strings_in(value) if string.strip() not in text]
    if not changed:
        return True
    text = text.casefold()
    words = {word for string in changed for word in _WORD.findall(_TAG.sub(" ", string))}
    whole = set(_WORD.findall(text))
    return all(
        word.casefold() in whole
        or word.casefold() in text
        or json.dumps(word)[1:-1].lower() in text
        for word in words
    )


def dropped_fields(template: ChatTemplate, marked: MarkedText) -> Iterator[Notice]:
    """Yields a notice for the tools and each field of a message that make no difference."""

    def is_unused(messages: list[Message], variables: dict[str, Any]) -> bool:
        try:
            return template.render(messages, variables) == marked.text
        except RecordError:
            return False

    def without(key: str, role: str) -> list[Message]:
        return [
            {k: v for k, v in given.items() if k != key} if message["role"] == role else given
            for message, given in zip(marked.messages, marked.prepared, strict=True)
        ]

    variables = marked.variables
    if variables["tools"] and is_unused(marked.prepared, variables | {"tools": None}):
        yield Notice("the chat template drops the list of tools", _ADVICE)
    fields = {(m["role"], key): None for m in marked.messages for key in m if key not in _READ_KEYS}
    for role, key in fields:
        # A result's name only repeats that of its call.
        if is_metadata(key) or (role, key) == ("tool", "name"):
            continue
        if is_unused(without(key, role), variables):
            yield Notice(f"the chat template drops the field {quoted(key)} of a message", _ADVICE)
