"""Shows where a template puts each piece of a conversation, by ending each with a numbered mark."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ...errors import RecordError
from ...reading.images import IMAGE, PART_END
from ...reading.messages import Message, function_of
from .template import CLOSE, OPEN, ChatTemplate

_MARK = re.compile(rf"{OPEN}(\d+){CLOSE}")


class Piece(NamedTuple):
    """A message's content, its reasoning, or one of its tool calls."""

    turn: int  # the index of its message
    key: Literal["content", "reasoning_content", "tool_calls"]
    value: Any
    rest: str = ""  # what follows the mark in a text


class MarkedText:
    """A rendered conversation, and the offset in it of each piece's mark.

    `prepare` turns a message into what the template is given.
    """

    def __init__(
        self,
        template: ChatTemplate,
        messages: list[Message],
        variables: dict[str, Any],
        prepare: Callable[[Message], Message],
    ) -> None:
        self._template, self._prepare = template, prepare
        self.messages, self.variables = messages, variables
        self.prepared = [prepare(message) for message in messages]
        self.text = template.render(self.prepared, variables)
        self.pieces: list[Piece] = []
        self.numbers: list[range] = []  # the pieces of each message
        self._marked = [self._mark(k, message) for k, message in enumerate(messages)]
        self._given = [prepare(message) for message in self._marked]
        try:
            text, self.places = _split(template.render(self._given, variables))
            self.has_marks = text == self.text
        except RecordError:
            self.has_marks = False
        if not self.has_marks:  # The template reacts to the marks, so they say nothing of `text`.
            self._marked, self._given, self.places = messages, self.prepared, {}
        self._order = sorted((place, self.pieces[n].turn) for n, place in self.places.items())

    def place(self, turn: int, key: str) -> tuple[int, Piece] | None:
        """Returns the offset of the mark in one of a message's texts, if it was rendered."""
        for n in self.numbers[turn]:
            if self.pieces[n].key == key and n in self.places:
                return self.places[n], self.pieces[n]
        return None

    def between_others(self, turn: int, place: int) -> tuple[int, int]:
        """Returns the nearest marks of other messages before and after `place`."""
        before = range(bisect_left(self._order, (place, -1)) - 1, -1, -1)
        after = range(bisect_right(self._order, (place, len(self.messages))), len(self._order))
        start = next((self._order[i][0] for i in before if self._order[i][1] != turn), 0)
        stops = (self._order[i][0] for i in after if self._order[i][1] != turn)
        return start, next(stops, len(self.text))

    def ending_after(
        self, turns: int, *, prompt: bool = False, without_content: bool = False
    ) -> tuple[int, str]:
        """Renders only the first `turns` messages, and returns what follows the last mark.

        With it comes that mark's offset in the whole text. The two renderings may differ before the
        mark, as when a template keeps the reasoning of the last reply only.
        """
        messages = self._given[:turns]
        if without_content:
            messages[-1] = self._prepare(self._marked[turns - 1] | {"content": ""})
        text, places = _split(self._template.render(messages, self.variables, prompt=prompt))
        shared = [(place, self.places[n]) for n, place in places.items() if n in self.places]
        here, there = max(shared, default=(0, 0))
        return there, text[here:]

    def _mark(self, turn: int, message: Message) -> Message:
        def mark(piece: Piece) -> str:
            self.pieces.append(piece)
            return f"{OPEN}{len(self.pieces) - 1}{CLOSE}"

        first, marked = len(self.pieces), dict(message)
        for key in ("reasoning_content", "content"):
            if isinstance(text := message.get(key), str) and (cut := _end_of_words(text)):
                marked[key] = text[:cut] + mark(Piece(turn, key, text, text[cut:])) + text[cut:]
        if "tool_calls" in message:
            marked["tool_calls"] = []
            for call in message["tool_calls"]:
                end = mark(Piece(turn, "tool_calls", call))
                if function := function_of(call):
                    call = call | {"function": function | {"name": function["name"] + end}}
                marked["tool_calls"].append(call)
        self.numbers.append(range(first, len(self.pieces)))
        return marked


def _end_of_words(text: str) -> int:
    """Templates trim whitespace and look for closing tags, so a mark goes before both.

    It goes before an image too, or else it would be a part of text that the message does not have.
    """
    while (text := text.rstrip()).endswith((IMAGE, PART_END)):
        text = text[:-1]
    inner = text[: max(text.rfind("<"), 0)].rstrip() if text.endswith(">") else ""
    return len(inner or text)


def _split(marked: str) -> tuple[str, dict[int, int]]:
    """Returns the text without its marks, and the offset at which each mark first appears."""
    parts = _MARK.split(marked)
    places: dict[int, int] = {}
    at = 0
    for text, number in zip(parts[::2], parts[1::2], strict=False):
        at += len(text)
        places.setdefault(int(number), at)
    return "".join(parts[::2]), places
