"""Reads messages, tool calls and tools, however a dataset spells them.

Every spelling becomes the one that chat templates expect. A message has a `role` and a text
`content`. It may also have `reasoning_content`, `tool_calls` with their arguments as objects, and
`weight: 0` if it is not to be trained. Its other fields are passed on for the template to use.
"""

import json
from datetime import date, datetime, time
from typing import Any

from ..errors import Notice, RecordError
from .records import describe, from_json_cell, quoted

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "function_call", "tool_call"),
    "tool": ("tool", "function", "ipython", "observation", "function_response", "tool_response"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_BODY_KEYS = {"content", "value", "tool_calls", "function_call", "refusal", *REASONING_KEYS}
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask")
EMPTY: tuple[object, ...] = (None, "", [], {})

NEEDS_PROCESSOR = "images are read only for a model that comes with an image processor"


def holds_messages(value: Any) -> bool:
    """Returns whether a value, or the JSON in a table's cell, is a list of messages."""
    items = from_json_cell(value)
    first = from_json_cell(items[0]) if isinstance(items, list) and items else None
    return isinstance(first, dict) and bool({"role", "from"} & first.keys())


def read_messages(value: Any, name: str, notices: list[Notice]) -> list[Message]:
    """Reads the value of the field `name`, and adds to `notices` whatever is lost."""
    items = value
    if isinstance(value, dict):
        # Older versions of `datasets` store a list of objects as an object of lists.
        lengths = {len(column) if type(column) is list else -1 for column in value.values()}
        rows = zip(*value.values(), strict=True) if lengths != {-1} and len(lengths) == 1 else None
        items = [dict(zip(value, row, strict=True)) for row in rows] if rows else [value]
    items = [from_json_cell(item) for item in items] if isinstance(items, list) else [None]
    if not all(isinstance(item, dict) for item in items):
        raise RecordError(
            f'field "{name}" holds {describe(value)}; expected a list of messages, each with a '
            "role and content"
        )
    return [_message(item, notices) for item in items]


def _message(item: dict[str, Any], notices: list[Notice]) -> Message:
    given = {key.strip().casefold(): value for key, value in item.items()}
    # Arrow fills in a message's absent keys, and templates test whether a key is there.
    rest = {key: value for key, value in without_nulls(given).items() if value not in EMPTY}
    said = _take(rest, "role", "from")
    spelling = str(said).strip().casefold()
    if (role := _ROLE_OF.get(spelling)) is None:
        raise RecordError(f"a message has the role {said!r:.60}; use one of {', '.join(_ROLES)}")
    if not _BODY_KEYS & given.keys():
        raise RecordError(f'a message has no "content" (found: {", ".join(item):.200}); add it')

    body = _take(rest, "content", "value", "refusal")
    calls = from_json_cell(_take(rest, "tool_calls", "function_call"))
    if spelling in ("function_call", "tool_call") and not calls:
        body, calls = None, _sharegpt_calls(body)
    before = len(notices)
    content, thought = _content(body, role, notices)
    message: Message = {"role": role, "content": content}
    if reasoning := _take(rest, *REASONING_KEYS, kind=str) or thought:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_call(call) for call in _listed(calls)]

    # A reply that has lost its call, or all that it said, would teach the model to stop early.
    kinds = (str(part.get("type")) for part in _listed(body) if isinstance(part, dict))
    has_call_part = any(kind.startswith(("tool", "function")) for kind in kinds)
    is_spoiled = len(notices) > before and (has_call_part or not (content or calls))
    weight = from_json_cell(_take(rest, *_WEIGHT_KEYS))
    if role == "assistant" and (weight == 0 or is_spoiled):
        message["weight"] = 0
    elif weight not in (None, 0) and (weight != 1 or role != "assistant"):
        advice = "a reply is trained in full unless its weight is 0, and no other message is"
        notices.append(Notice("a message's weight is not applied", advice))
    return message | rest


def _take(values: dict[str, Any], *spellings: str, kind: type = object) -> Any:
    """Removes and returns the first of `spellings` that is there, and any copies of it."""
    found = [key for key in spellings if key in values and isinstance(values[key], kind)]
    value = values[found[0]] if found else None
    for key in found:
        if values[key] == value:
            del values[key]
    return value


def _content(body: Any, role: str, notices: list[Notice]) -> tuple[str, str]:
    """Returns the text and the reasoning in a message's content."""
    if isinstance(body, bytes):
        body = body.decode(errors="surrogateescape")
    if body is None or isinstance(body, str):
        return body or "", ""
    parts = _listed(body)
    if role == "tool" and not all(map(_is_part, parts)):
        return json.dumps(body, ensure_ascii=False, default=str), ""
    if isinstance(body, int | float):
        return json.dumps(body), ""
    texts, thoughts = list[str](), list[str]()
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        if not isinstance(part, dict) or not {"type", "text"} & part.keys():
            raise RecordError(
                f"a message's content is {describe(body)}; expected text, or a list of parts "
                'such as {"type": "text", "text": "Hello"}'
            )
        kind = str(part.get("type", "text"))
        keys = ("text", "value", "content", kind)
        text = next((part[key] for key in keys if isinstance(part.get(key), str)), None)
        if kind in REASONING_KEYS and text is not None:
            thoughts.append(text)
        elif kind.endswith(("text", "refusal")) and (text is not None or len(part) == 1):
            texts.append(text or "")
        else:
            what = f"a content part of type {quoted(kind)} is dropped"
            why = NEEDS_PROCESSOR if "image" in kind else "only the text of a message is read"
            notices.append(Notice(what, why))
    return "".join(texts), "".join(thoughts)


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type", ""))
    return value.keys() == {"text"} or kind.endswith("text") or kind.startswith("image")


def _sharegpt_calls(body: Any) -> list[Any]:
    calls = _listed(from_json_cell(body))
    if not all(isinstance(call, dict) and {"name", "function"} & call.keys() for call in calls):
        raise RecordError(
            f"a function_call turn holds {describe(body)}; expected JSON such as "
            '{"name": "add", "arguments": {"a": 1}}'
        )
    return calls


def _call(call: Any) -> Any:
    call = _as_function(from_json_cell(call), beside=("id",))
    if function := function_of(call):
        arguments = function.get("arguments", "")
        parsed = {} if arguments == "" else from_json_cell(arguments)
        function["arguments"] = parsed if isinstance(parsed, dict) else arguments
    return call


def read_tools(value: Any) -> Any:
    if isinstance(value, str):  # a description in prose, or JSON for no tools
        return value if from_json_cell(value) else None
    if isinstance(value, dict) and not {"name", "function"} & value.keys():
        return value
    tools = [_as_function(without_nulls(from_json_cell(tool))) for tool in _listed(value or [])]
    for function in filter(None, map(function_of, tools)):
        if "parameters" in function:
            function["parameters"] = without_nulls(from_json_cell(function["parameters"]))
    return tools or None


def _as_function(value: Any, beside: tuple[str, ...] = ()) -> Any:
    """Wraps a tool or a call of the older form, which has its `name` at the top level."""
    if not isinstance(value, dict) or "name" not in value or "function" in value:
        return value
    if value.get("type", "function") != "function":
        return value
    outer = {key: value[key] for key in beside if key in value} | {"type": "function"}
    return outer | {"function": {key: item for key, item in value.items() if key not in outer}}


def function_of(call: Any) -> dict[str, Any] | None:
    """Returns the part of a tool or a call that has its name, if it is of the usual form."""
    function = call.get("function") if isinstance(call, dict) else None
    is_named = isinstance(function, dict) and isinstance(function.get("name"), str)
    return function if is_named else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def without_nulls(value: Any) -> Any:
    """Undoes what Arrow does to JSON: it pads objects with nulls, and reads dates as timestamps."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return value.isoformat() if isinstance(value, date) else value
