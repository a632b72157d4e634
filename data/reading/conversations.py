"""Reads a record as a list of chat messages, from any of the forms that datasets use."""

from typing import Any

from ..errors import RecordError
from .records import Fields, describe, field, from_json_cell

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")


def messages_of(record: Any, fields: Fields) -> list[Message]:
    """Returns a record's chat messages, or an empty list if the record is null or empty.

    Assistant turns inside a prompt field get `weight` 0, which makes them context, not targets.
    """
    if record is None:
        return []
    if fields.messages:
        value = from_json_cell(field(record, fields.messages, "messages_field"))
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
    return from_json_cell(record.get("tools")) or None


def _messages(value: Any, name: str) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RecordError(
            f'field "{name}" holds {describe(value)}; expected a list of messages, each with a '
            "role and content"
        )
    return [_message(item) for item in value]


def _message(item: dict[str, Any]) -> Message:
    # Drop nulls: Arrow fills in a message's absent keys, and templates test whether a key is there.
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
        raise RecordError(f"a message's content is {describe(content)}; only text is supported")
    return {"role": role, "content": content, **message}
