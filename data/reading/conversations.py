"""Reads a record as a conversation, from any of the forms that datasets use.

A record has a list of messages, or a prompt and its completion. A system prompt, earlier exchanges
and tools may be in further fields. `messages.py` reads the messages themselves.
"""

from typing import Any, NamedTuple

from ..errors import Notice
from .messages import EMPTY, Message, holds_messages, read_messages, read_tools, without_nulls
from .records import Fields, field, from_json_cell, joined, optional_field


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Any
    variables: dict[str, Any]  # further values for the template, such as `enable_thinking`
    columns: list[str]  # the record's fields that were read
    notices: list[Notice]


def conversation_of(record: Any, fields: Fields) -> Conversation | None:
    """Returns a record's conversation, or None if the record is null or empty."""
    if record is None:
        return None
    columns, notices = fields.names, list[Notice]()

    def extra(*names: str, kind: Any) -> Any:
        for name in names:
            value = optional_field(record, name)
            value = value if kind is str else without_nulls(from_json_cell(value))
            if value and isinstance(value, kind):
                columns.append(name)
                return value
        return None

    if fields.messages:
        value = from_json_cell(field(record, fields.messages, "messages_field"))
        messages = read_messages(value, fields.messages, notices) if value else []
    else:
        messages = _prompt_and_completion(record, fields, notices)
    if not messages:
        return None

    first = int(messages[0]["role"] in ("system", "developer"))
    if not fields.messages and (history := _history(optional_field(record, "history"), notices)):
        columns.append("history")
        messages[first:first] = history
    unused = [name for name in ("system", "system_prompt") if name not in columns]
    if not first and (system := extra(*unused, kind=str)):
        messages.insert(0, {"role": "system", "content": system})
    tools = read_tools(extra("tools", "functions", kind=list | dict) or extra("tools", kind=str))
    if from_json_cell(optional_field(record, "weight")) not in (*EMPTY, 1):
        advice = "to leave a reply out, give its message a weight of 0"
        notices.append(Notice("the weight of a whole conversation is not applied", advice))
    if not any(message["role"] == "assistant" for message in messages):
        notices.append(Notice("no message is a reply", "such a conversation has no targets"))
    variables = extra("chat_template_kwargs", kind=dict) or {}
    return Conversation(messages, tools, variables, columns, notices)


def _prompt_and_completion(record: Any, fields: Fields, notices: list[Notice]) -> list[Message]:
    prompt = joined(record, fields.prompt, "prompt_field")
    completion = field(record, fields.completion, "completion_field")
    if completion in EMPTY:
        return []
    if isinstance(prompt, str) and prompt.startswith("[") and holds_messages(prompt):
        prompt = from_json_cell(prompt)  # a table's cell
        completion = from_json_cell(completion) if holds_messages(completion) else completion
    if not isinstance(prompt, list | dict):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(completion, list | dict):
        completion = [{"role": "assistant", "content": completion}]
    context = [
        message | {"weight": 0} if message["role"] == "assistant" else message
        for message in read_messages(prompt, fields.prompt[0], notices)
    ]
    return context + read_messages(completion, fields.completion, notices)


def _history(value: Any, notices: list[Notice]) -> list[Message]:
    """Reads Alpaca's earlier exchanges. Their replies are trained, as in LLaMA-Factory."""
    value = from_json_cell(value)
    if holds_messages(value):
        return read_messages(value, "history", notices)
    if not isinstance(value, list) or any(type(p) is not list or len(p) != 2 for p in value):
        return []
    roles = ("user", "assistant")
    turns = [{"role": roles[k], "content": pair[k]} for pair in value for k in (0, 1)]
    return read_messages(turns, "history", notices)
