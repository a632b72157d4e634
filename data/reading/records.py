"""Works out which fields of a record hold the document, and reads values from those fields.

A document is plain text, a conversation, or a prompt and its completion.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..config import Source
from ..errors import RecordError
from .limits import check_json_size

_MISSING = object()


class Fields(NamedTuple):
    """The names of the fields to read: `text`, or `messages`, or both `prompt` and `completion`.

    A text or a prompt may be joined from several fields.
    """

    text: tuple[str, ...] = ()
    messages: str = ""
    prompt: tuple[str, ...] = ()
    completion: str = ""

    @property
    def names(self) -> list[str]:
        return [name for name in (*self.text, self.messages, *self.prompt, self.completion) if name]


TEXT = Fields(text=("text",))
ALPACA = Fields(prompt=("instruction", "input"), completion="output")
_PAIR = Fields(prompt=("prompt",), completion="completion")


def candidate_fields(source: Source) -> list[Fields]:
    if source.text_field:
        return [Fields(text=_as_tuple(source.text_field))]
    if source.messages_field:
        return [Fields(messages=source.messages_field)]
    pairs = [
        Fields(
            prompt=_as_tuple(source.prompt_field or usual.prompt),
            completion=source.completion_field or usual.completion,
        )
        for usual in (_PAIR, ALPACA)
    ]
    if source.prompt_field or source.completion_field or source.chat_template is False:
        return pairs
    chats = [Fields(messages="messages"), Fields(messages="conversations"), *pairs]
    return chats if source.chat_template else [TEXT, *chats]


def _as_tuple(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def choose_fields(record: Any, source: Source) -> Fields:
    """Chooses the fields to read from every record of a source, given its first record."""
    candidates = candidate_fields(source)
    if not isinstance(record, dict):
        return candidates[0]
    present = [
        fields
        for fields in candidates
        if has_field(record, fields.names[-1])
        and (not fields.prompt or has_field(record, fields.prompt[0]))
    ]
    # A table has every column in every row, so an empty one says nothing of the source's kind.
    filled = [fields for fields in present if _find(record, fields.names[-1]) not in (None, "")]
    if TEXT in present and filled in ([], [ALPACA]):
        filled = present
    present = filled or present
    if present[:1] == [TEXT] and (rivals := [f for f in present[1:] if f != ALPACA]):
        option = "messages_field" if rivals[0].messages else "completion_field"
        name = rivals[0].names[-1]
        raise RecordError(
            f'has both "text" and "{name}"; set text_field: text to score all of the text, '
            f"or {option}: {name} to score only the replies"
        )
    # Half of a pair shows what was meant, so that an error names the half that is missing.
    halves = [
        fields
        for fields in candidates
        if fields.prompt
        and any(has_field(record, n) for n in (fields.prompt[0], fields.completion))
    ]
    return (present or halves or candidates)[0]


def has_field(record: Any, name: str) -> bool:
    return _find(record, name) is not _MISSING


def optional_field(record: Any, name: str) -> Any:
    return None if (value := _find(record, name)) is _MISSING else value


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
    if not isinstance(value, str):
        return value
    check_json_size(value)
    try:
        return json.loads(value)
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


def joined(record: Any, names: tuple[str, ...], option: str) -> Any:
    """Returns the value of one field, or the texts of several joined by newlines."""
    if len(names) == 1 or not any(has_field(record, name) for name in names):
        return field(record, names[0], option)
    texts = []
    for name in names:
        value = optional_field(record, name)
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        if isinstance(value, dict | list) and value:
            raise RecordError(
                f'field "{name}" holds {describe(value)}, but {option} can join only text'
            )
        if value not in (None, "", [], {}):
            texts.append(str(value))
    return "\n".join(texts)


def describe(value: Any) -> str:
    return f"{type(value).__name__} {str(value)[:60]!r}"


def quoted(name: str) -> str:
    """Quotes a name that came from a file, with any control characters escaped."""
    return f'"{repr(name[:60])[1:-1]}"'


def strings_in(value: Any) -> Iterator[str]:
    """Yields every string in a nested value. The start of binary data stands for all of it."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, bytes):
        yield repr(value[:20])
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def text_of(record: Any, fields: Fields, source: Source) -> str | None:
    if record is None or (isinstance(record, str) and not source.text_field):
        return record
    value = joined(record, fields.text, "text_field")
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if value is None or isinstance(value, str):
        return value
    raise RecordError(
        f'field "{fields.text[0]}" holds {describe(value)}, not text; set text_field to one that '
        "holds text, or messages_field for conversations"
    )


def group_of(record: Any, name: str) -> str:
    value = field(record, name, "split_by")
    text = json.dumps(value) if isinstance(value, bool) else str(value).strip()
    if value is None or isinstance(value, dict | list) or not text or not text.isprintable():
        raise RecordError(
            f'split_by field "{name}" holds {describe(value)}, which cannot name a set; '
            "give every record a value that is printable and not blank"
        )
    return text
