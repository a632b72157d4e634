"""Works out which fields of a record hold the document, and reads values from those fields.

A document is plain text, a conversation, or a prompt and its completion.
"""

import json
from typing import Any, NamedTuple

from ..config import Source
from ..errors import RecordError

_MISSING = object()


class Fields(NamedTuple):
    """The names of the fields to read: `text`, or `messages`, or both `prompt` and `completion`."""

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
    """Chooses the fields to read from every record of a source, given its first record."""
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
    return None if value is None else _find(from_json_cell(value), inner)


def from_json_cell(value: Any) -> Any:
    """Parses a string as JSON, the way tables store nested values. Anything else is unchanged."""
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
        raise RecordError(f'expected an object with a field "{name}", got {describe(record)}')
    if (value := _find(record, name)) is _MISSING:
        found = ", ".join(f'"{key[:60]}"' for key in _names(record)[:30]) or "none"
        raise RecordError(f'no field "{name}" (found: {found}); set {option}, or add the field')
    return value


def describe(value: Any) -> str:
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
        f'field "{fields.text}" holds {describe(value)}, not text; set text_field to one that '
        "holds text, or messages_field for conversations"
    )


def group_of(record: Any, name: str) -> str:
    value = field(record, name, "split_by")
    text = json.dumps(value) if isinstance(value, bool) else str(value).strip()
    if value is None or isinstance(value, dict | list) or not text or not text.isprintable():
        raise RecordError(
            f'split_by field "{name}" holds {describe(value)}, which cannot name a set; '
            "give every record a value"
        )
    return text
