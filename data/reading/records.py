"""What a record holds: text, a conversation, or a prompt and its completion."""

import json
from typing import Any, NamedTuple

from ..config import Source
from .readers import RecordError

Message = dict[str, Any]

_MISSING = object()
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")


class Fields(NamedTuple):
    """The fields in use: one of `text` and `messages`, or both `prompt` and `completion`."""

    text: str = ""
    messages: str = ""
    prompt: str = ""
    completion: str = ""


def candidate_fields(source: Source) -> list[Fields]:
    pair = Fields("", "", source.prompt_field or "prompt", source.completion_field or "completion")
    if source.text_field:
        return [Fields(text=source.text_field)]
    if source.messages_field:
        return [Fields(messages=source.messages_field)]
    if source.prompt_field or source.completion_field or source.chat_template is False:
        return [pair]
    chats = [Fields(messages="messages"), Fields(messages="conversations"), pair]
    return chats if source.chat_template else [Fields(text="text"), *chats]


def choose_fields(record: Any, source: Source) -> Fields:
    """The layout of a source, from its first record."""
    candidates = candidate_fields(source)
    if not isinstance(record, dict):
        return candidates[0]
    present = [
        fields
        for fields in candidates
        if all(_find(record, name) is not _MISSING for name in fields if name)
    ]
    if len(present) > 1 and present[0].text:
        other = present[1]
        option = "messages_field" if other.messages else "completion_field"
        name = other.messages or other.completion
        raise RecordError(
            f'has both "text" and "{name}"; set text_field: text to score all of the text, '
            f"or {option}: {name} to score only the replies"
        )
    return (present or candidates)[0]


def _find(record: Any, name: str) -> Any:
    if isinstance(record, list) and name.isdecimal():
        return record[int(name)] if int(name) < len(record) else _MISSING
    if isinstance(record, dict):
        if name in record:
            return record[name]
        alike = [key for key in record if key.strip().casefold() == name.strip().casefold()]
        if len(alike) == 1:
            return record[alike[0]]
    outer, dot, inner = name.partition(".")
    if not dot or (value := _find(record, outer)) is _MISSING:
        return _MISSING
    return None if value is None else _find(_parsed(value), inner)


def _parsed(value: Any) -> Any:
    """A table keeps a nested value as JSON in a cell."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _names(record: dict[str, Any], depth: int = 3) -> list[str]:
    return [
        name
        for key, value in record.items()
        for name in (
            [f"{key}.{inner}" for inner in _names(value, depth - 1)]
            if isinstance(value, dict) and value and depth
            else [key]
        )
    ]


def field(record: Any, name: str, option: str) -> Any:
    if not isinstance(record, dict):
        raise RecordError(f'expected an object with a field "{name}", got {_show(record)}')
    if (value := _find(record, name)) is _MISSING:
        found = ", ".join(f'"{key[:60]}"' for key in _names(record)[:30]) or "none"
        raise RecordError(f'no field "{name}" (found: {found}); set {option}, or add the field')
    return value


def _show(value: Any) -> str:
    return f"{type(value).__name__} {str(value)[:60]!r}"


def text_of(record: Any, fields: Fields, source: Source) -> str | None:
    if record is None or (isinstance(record, str) and not source.text_field):
        return record
    value = field(record, fields.text, "text_field")
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if value is None or isinstance(value, str):
        return value
    raise RecordError(
        f'field "{fields.text}" holds {_show(value)}, not text; set text_field to one that '
        "holds text, or messages_field for conversations"
    )


def group_of(record: Any, name: str) -> str:
    value = field(record, name, "split_by")
    text = json.dumps(value) if isinstance(value, bool) else str(value).strip()
    if value is None or isinstance(value, dict | list) or not text or not text.isprintable():
        raise RecordError(
            f'split_by field "{name}" holds {_show(value)}, which cannot name a set; '
            "give every record a value"
        )
    return text


def messages_of(record: Any, fields: Fields) -> list[Message]:
    """Empty for a null or empty record. In a prompt, even the assistant's turns are context."""
    if record is None:
        return []
    if fields.messages:
        value = _parsed(field(record, fields.messages, "messages_field"))
        return _messages(value, fields.messages) if value else []
    prompt = field(record, fields.prompt, "prompt_field")
    completion = field(record, fields.completion, "completion_field")
    if completion in (None, "", []):
        return []
    if prompt is None or isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    context = [
        message | {"weight": 0} if message["role"] == "assistant" else message
        for message in _messages(prompt, fields.prompt)
    ]
    return context + _messages(completion, fields.completion)


def tools_of(record: dict[str, Any]) -> Any:
    return _parsed(record.get("tools")) or None


def _messages(value: Any, name: str) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RecordError(
            f'field "{name}" holds {_show(value)}; expected a list of messages, each with a '
            "role and content"
        )
    return [_message(item) for item in value]


def _message(item: dict[str, Any]) -> Message:
    # Arrow gives every message every key, and templates test for a key's presence.
    message = {key.casefold(): value for key, value in item.items() if value is not None}
    said = message.pop("role", None) or message.pop("from", None)
    role = str(said).strip().casefold()
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise RecordError(f"a message has the role {said!r}; use one of {', '.join(_KNOWN_ROLES)}")
    if not {"content", "value", "tool_calls"} & {key.casefold() for key in item}:
        raise RecordError(f'a message has no "content" (found: {", ".join(item)}); add it')
    content = message.pop("content", None) or message.pop("value", "")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RecordError(f"a message's content is {_show(content)}; only text is supported")
    return {"role": role, "content": content, **message}
