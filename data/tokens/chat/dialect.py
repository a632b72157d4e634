"""Finds out how a template wants its messages spelled, by rendering small trial conversations.

Templates differ: one takes a call's arguments as an object and another as JSON text, and each has
its own key for reasoning. Given the wrong spelling, they fail or silently leave the content out.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...errors import RecordError
from ...reading.images import IMAGE, as_parts
from ...reading.messages import REASONING_KEYS, Message, function_of
from .template import ChatTemplate

_WANTED = "Xyzzy"  # the text that a trial must show


class Dialect(NamedTuple):
    content_as_parts: bool = False
    arguments_as_text: bool = False
    no_content_beside_calls: str | None = ""
    reasoning_key: str = REASONING_KEYS[0]
    tool_role: str = "tool"
    developer_role: str = "developer"
    reads_images: bool = False

    def spell(self, message: Message) -> Message:
        spelled = dict(message)
        roles = {"tool": self.tool_role, "developer": self.developer_role}
        spelled["role"] = roles.get(message["role"], message["role"])
        if "reasoning_content" in message:
            spelled[self.reasoning_key] = spelled.pop("reasoning_content")
        if self.reads_images and IMAGE in message["content"]:
            spelled["content"] = as_parts(message["content"])
        elif self.content_as_parts:
            spelled["content"] = [{"type": "text", "text": message["content"]}]
        elif "tool_calls" in message and not message["content"]:
            spelled["content"] = self.no_content_beside_calls
        if "tool_calls" in message and self.arguments_as_text:
            spelled["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        return spelled


def _with_text_arguments(call: Any) -> Any:
    function = function_of(call)
    if function is None or isinstance(function["arguments"], str):
        return call
    text = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return call | {"function": function | {"arguments": text}}


def find_dialect(template: ChatTemplate) -> Dialect:
    dialect = Dialect()

    def first_to_show(options: Iterable[dict[str, Any]], *trials: list[Message]) -> Dialect:
        for candidate in (dialect._replace(**option) for option in options):
            for trial in trials:
                try:
                    text = template.render([candidate.spell(message) for message in trial], {})
                except RecordError:
                    continue
                if _WANTED in text and f"{{'key': '{_WANTED}'}}" not in text:  # not Python's repr
                    return candidate
        return dialect

    def say(role: str, content: str = "a", **more: Any) -> Message:
        return {"role": role, "content": content, **more}

    def call(argument: str, **more: Any) -> Message:
        function = {"name": "f", "arguments": {"key": argument}}
        calls = [{"id": "call00001", "type": "function", "function": function}]
        return say("assistant", "", tool_calls=calls, **more)

    user, reply = say("user"), say("assistant")
    dialect = first_to_show(
        [{}, {"content_as_parts": True}],
        [user, say("assistant", _WANTED)],
        [say("system"), user, say("assistant", _WANTED)],
    )
    dialect = first_to_show(
        (
            {"arguments_as_text": as_text, "no_content_beside_calls": nothing}
            for nothing in ("", None)
            for as_text in (False, True)
        ),
        [user, call(_WANTED)],
    )
    dialect = first_to_show(
        ({"reasoning_key": key} for key in REASONING_KEYS),
        [user, say("assistant", reasoning_content=_WANTED)],
        [user, call("a", reasoning_content=_WANTED)],
    )
    dialect = first_to_show(
        ({"tool_role": role} for role in ("tool", "ipython", "function")),
        [user, call("a"), say("tool", _WANTED, name="f", tool_call_id="call00001"), reply],
    )
    return first_to_show(
        ({"developer_role": role} for role in ("developer", "system")),
        [say("developer", _WANTED), user, reply],
    )
