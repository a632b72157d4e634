"""Locates each reply in a rendered conversation.

A reply is what the model would generate. It begins where the template's prompt for it ends, and
runs through the token that ends its turn.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...errors import RecordError
from ...reading.messages import Message
from .dialect import Dialect
from .marks import MarkedText
from .template import ChatTemplate

_PLAIN_KEYS = {"role", "content", "reasoning_content", "name"}


class Reply(NamedTuple):
    """A reply's character offsets. `start:stop` is its text, and `stop:closed` ends the turn.

    `opened:start` is what the template puts before the text, such as an empty reasoning block.
    """

    opened: int
    start: int
    stop: int
    closed: int


class ReplyFinder:
    """Learns from a trial conversation how a template begins and ends a reply."""

    def __init__(self, template: ChatTemplate, dialect: Dialect) -> None:
        self._template = template
        # A tag counts as one unit even where the tokenizer spells it out.
        tag = rf"{template.special_token}|<[^<>\s]+>|\[/?[A-Z_]+\]"
        self._unit = re.compile(rf"{tag}|\w+|.", re.DOTALL)
        self._tag = re.compile(rf"\s*(?:{tag})")
        self._last_tag = re.compile(rf"(?:{tag})$")
        self._special = re.compile(rf"\s*{template.special_token}")

        self._after_last_reply: str | None = None  # None if the template refuses the trials
        self._closing = ""  # the part of that which ends the turn
        self._prompt = ""  # what follows a user's message when a reply is asked for
        self._header = ""  # the start of a reply's turn, which the model does not generate
        self._writes_prompt = self._keeps_whitespace = True
        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        system = [{"role": "system", "content": "c"}]
        for trial in (exchange * 2, system + exchange * 2, exchange):
            try:
                self._learn(trial, dialect)
                break
            except (RecordError, LookupError):
                continue

    def _learn(self, trial: list[Message], dialect: Dialect) -> None:
        marked = MarkedText(self._template, trial, {}, dialect.spell)
        text, first = marked.text, len(trial) % 2 + 1  # the first reply
        asked, answered = marked.places[first - 1], marked.places[first]
        ending = text[marked.places[len(trial) - 1] :]

        after_user = marked.ending_after(first)[1]
        prompt = marked.ending_after(first, prompt=True)[1]
        user_end = self._agreed(after_user, text, asked)
        prompt_end = self._agreed(prompt, text, asked)
        # A prompt in other words than the turn's own does not show where the reply starts.
        leftovers = (prompt[prompt_end - asked :], text[prompt_end : answered - 1])
        is_reworded = all(self._tag.sub("", leftover).strip() for leftover in leftovers)
        writes_prompt = bool(text[user_end:prompt_end].strip()) and not is_reworded
        spaced = [*trial[:-1], {"role": "assistant", "content": "b \t"}]
        spaced_text = MarkedText(self._template, spaced, {}, dialect.spell).text

        closing = ending.rstrip() or ending
        # What follows only the last reply ends the conversation, and not the turn.
        has_trailer = not text.startswith(closing, answered) or ending == text[asked : answered - 1]
        tag = self._tag.match(closing)
        if has_trailer and tag and (self._special.match(closing) or ending == prompt):
            closing = tag[0]
        elif self._template.eos in closing:
            closing = "".join(closing.partition(self._template.eos)[:2])
        elif specials := list(self._special.finditer(closing)):
            closing = closing[: specials[-1].end()]

        self._after_last_reply, self._closing, self._prompt = ending, closing, prompt
        self._header = text[user_end : prompt_end if writes_prompt else answered - 1]
        self._writes_prompt, self._keeps_whitespace = writes_prompt, "b \t" in spaced_text

    def find(self, marked: MarkedText, turns: Iterable[int]) -> Iterator[Reply]:
        text = marked.text
        declared = self._template.generation_starts(marked.prepared, marked.variables, text)
        prompts: dict[tuple[str, str], str] = {}
        for k in turns:
            content = self._content(marked, k)
            call = marked.place(k, "tool_calls")
            is_plain = not call and not marked.place(k, "reasoning_content")
            if content and is_plain and not self._writes_prompt:
                opened = content[0]
            else:
                opened = self._opened(marked, k, content, prompts)

            # Some templates write a reply's text only after the results of its calls.
            is_apart = content and call and marked.between_others(k, call[0])[1] < content[1]
            keys = marked.messages[k].keys()
            empty = text.find(self._closing, opened) if not marked.numbers[k] else -1
            if content and keys <= _PLAIN_KEYS and self._after_last_reply is not None:
                stop, closed = content[1], self._closed(text, content[1])
            elif empty >= 0 and keys <= _PLAIN_KEYS and self._closing.strip():
                stop, closed = empty, self._closed(text, empty)
            else:
                stop, closed = self._end(marked, k, without_content=bool(is_apart))
            if stop < opened and not content:
                raise _rewritten(k)

            after, _ = marked.between_others(k, opened + 1)
            opened = self._as_declared(text, opened, [a for a in declared if after <= a <= stop])
            start = max(content[0], opened) if content and is_plain else opened
            yield Reply(opened, start, stop, closed)
            if content and is_apart:
                yield Reply(content[0], *content, self._closed(text, content[1]))

    def _as_declared(self, text: str, opened: int, declared: list[int]) -> int:
        """Moves a reply's start to the nearest `{% generation %}`, but never past its words."""
        nearest = min(declared, key=lambda at: abs(at - opened), default=opened)
        skipped = text[opened:nearest].removeprefix(self._header)
        return opened if self._tag.sub("", skipped).strip() else nearest

    def _content(self, marked: MarkedText, k: int) -> tuple[int, int] | None:
        """Returns where a reply's content is, if the template wrote it unchanged but for spaces."""
        if not (found := marked.place(k, "content")):
            return None
        text, (at, piece) = marked.text, found
        head = piece.value[: len(piece.value) - len(piece.rest)]
        heads = (head, head.lstrip()) if self._keeps_whitespace else (head.lstrip(),)
        rests = (piece.rest, piece.rest.rstrip())[not self._keeps_whitespace :]
        start = next((at - len(head) for head in heads if text.endswith(head, 0, at)), None)
        stop = next((at + len(rest) for rest in rests if text.startswith(rest, at)), None)
        return None if start is None or stop is None else (start, stop)

    def _opened(
        self,
        marked: MarkedText,
        k: int,
        content: tuple[int, int] | None,
        prompts: dict[tuple[str, str], str],
    ) -> int:
        """Returns where the prompt for reply k ends, as far as the text agrees with that prompt."""
        text = marked.text
        previous = marked.place(k - 1, "content") if k else None
        own = [marked.places[n] for n in marked.numbers[k] if n in marked.places]
        limit = min([*own, content[0]] if content else own, default=len(text))
        # Most prompts in a conversation end alike, which saves rendering it again for each reply.
        kind = (marked.messages[k - 1]["role"], previous[1].rest if previous else "")
        if previous and kind in prompts and text.startswith(prompts[kind], previous[0]):
            return min(previous[0] + len(prompts[kind]), limit)
        try:
            at, prompt = marked.ending_after(k, prompt=True)
        except RecordError:  # Some templates refuse a conversation before its first user message.
            if (header := text.rfind(self._header, 0, limit)) >= 0 and self._header and own:
                return header + len(self._header)
            if content:
                return content[0]
            raise
        end = self._agreed(prompt, text, at)
        if missing := at + len(prompt) - end:
            if not own and missing > len(self._prompt):
                raise _rewritten(k)
            # The turn before this one is ended differently when it is the last.
            header = text.find(self._header, max(at, end - len(self._header) + 1), limit)
            if own and self._header and header >= 0:
                return header + len(self._header)
        elif not self._writes_prompt:
            end = self._agreed(self._header, text, end)
        elif previous and previous[0] == at and kind[0] != "assistant":
            prompts[kind] = prompt
        return min(end, limit)

    def _end(self, marked: MarkedText, k: int, *, without_content: bool) -> tuple[int, int]:
        """Returns a reply's `stop` and `closed`, from a rendering in which it is the last."""
        text, usual = marked.text, self._after_last_reply
        at, ending = marked.ending_after(k + 1, without_content=without_content)
        if usual is not None and ending.endswith(usual):
            body = ending.removesuffix(usual)
            if text.startswith(body, at):
                return at + len(body), self._closed(text, at + len(body))
        ending = ending.rstrip()
        end = self._agreed(ending, text, at)
        if end == at + len(ending):
            tag = self._last_tag.search(ending)
            return at + tag.start() if tag else end, end
        if tag := self._tag.match(text, end):
            return end, tag.end()
        raise _rewritten(k)

    def _closed(self, text: str, stop: int) -> int:
        """Returns the end of what closes the turn of a reply whose text ends at `stop`."""
        if self._closing.strip() and text.startswith(self._closing, stop):
            return stop + len(self._closing)
        if special := self._special.match(text, stop):
            starts_turn = self._header.lstrip().startswith(special[0].lstrip())
            return stop if starts_turn and self._closing.strip() else special.end()
        agreed = text[stop : self._agreed(self._closing, text, stop)]
        if not agreed.strip() and self._tag.match(self._closing):
            tag = self._tag.match(text, stop)
            return tag.end() if tag else stop + len(agreed)
        return stop + len(agreed.rstrip() or agreed)

    def _agreed(self, expected: str, text: str, at: int) -> int:
        """Returns how far `text` follows `expected` from `at`, in whole tags and words."""
        if text.startswith(expected, at):
            return at + len(expected)
        units = self._unit.finditer(expected)
        return at + next(u.start() for u in units if not text.startswith(u[0], at + u.start()))


def _rewritten(k: int) -> RecordError:
    return RecordError(
        f"the chat template rewrites message {k + 1} or those before it as the conversation goes "
        "on, so the reply cannot be located; set chat_template to one that only appends"
    )
