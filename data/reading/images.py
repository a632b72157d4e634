"""Finds the images of a record's conversation, in any of the forms that datasets use.

An image is given in a content part, or in a column of the record. Then its place is shown by a bare
part, as in TRL, or by `<image>` in the text, as in LLaVA. In every form, the result is a
conversation with the character `IMAGE` at each image's place, and the images in that order.
"""

import re
from base64 import b64decode
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ..errors import RecordError
from .conversations import Conversation, conversation_of
from .headers import is_wanted
from .messages import Message
from .records import Fields, describe, from_json_cell, optional_field

# Unicode noncharacters, like those that mark a template's text.
IMAGE = "\ufdd4"
PART_END = "\ufdd5"  # between two parts of text, as a template may trim or separate them
ImageValue = str | bytes  # a file's path as the record gives it, or else its content

_COLUMNS = ("images", "image", "image_paths", "image_path")
_VALUE_KEYS = ("image", "path", "url", "image_url", "base64", "bytes", "data", "source")
_TAG = "<image>"
_NUMBERED = re.compile(rf"{IMAGE}(\d*){PART_END}")
_NEEDLESS_END = re.compile(rf"(?<={IMAGE}){PART_END}|{PART_END}(?={IMAGE}|\Z)")
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGg)[A-Za-z0-9+/=\s]+")  # a JPEG or a PNG


def has_image_column(record: Any) -> bool:
    return isinstance(record, dict) and bool(_column(record)[1])


def has_images(record: Any, fields: Fields) -> bool:
    parts: list[Any] = []
    _numbered_record(record, fields, parts)
    return bool(parts or _column(record)[1])


def conversation_with_images(
    record: Any, fields: Fields, *, tags_are_text: bool
) -> tuple[Conversation | None, list[ImageValue]]:
    """Returns a record's conversation and its images.

    With `tags_are_text`, `<image>` in a record that has no image is text, and not a mistake.
    """
    parts: list[Any] = []
    numbered = _numbered_record(record, fields, parts)
    if (conversation := conversation_of(numbered if parts else record, fields)) is None:
        return None, []
    name, listed = _column(record)
    messages = [dict(message) for message in conversation.messages]
    if not parts and (listed or not tags_are_text):
        _mark_tags(messages, len(listed))
    numbers = [n for message in messages for n in _NUMBERED.findall(message["content"])]
    given = [parts[int(n)] if n and int(n) < len(parts) else None for n in numbers]
    if len(listed) == len(given):  # The column may hold the bytes of files that the parts name.
        for part, held in zip(given, map(_given, listed), strict=True):
            if part and isinstance(held, str) and Path(str(part)).name != Path(held).name:
                raise RecordError(f'a content part and "{name}" give different images; keep one')
        given = [None] * len(given)
    if (places := given.count(None)) != len(listed):
        advice = "" if listed or parts else f". If {_TAG} is only text, set special_tokens: false"
        raise RecordError(
            f'the conversation has places for {places} image(s), but "{name}" holds '
            f"{len(listed)}; give one image for each {_TAG} or bare image part{advice}"
        )
    unused = iter(listed)
    images = [_value(next(unused) if value is None else value) for value in given]
    for message in messages:
        content = _NUMBERED.sub(IMAGE, message["content"])
        message["content"] = _NEEDLESS_END.sub("", content)  # so that every form has one key
        if message["role"] == "assistant" and message.get("weight") != 0:
            message["content"] = message["content"].replace(PART_END, "")
            if IMAGE in message["content"]:
                raise RecordError("a reply holds an image; give that message a weight of 0")
    if sum(message["content"].count(IMAGE) for message in messages) != len(images):
        raise RecordError(f"a message holds the noncharacter U+{ord(IMAGE):04X}; remove it")
    return conversation._replace(messages=messages, columns=[*conversation.columns, name]), images


def as_parts(content: str) -> list[dict[str, str]]:
    """Returns a content with `IMAGE` in it as the list of parts that chat templates expect."""
    pieces = [piece for piece in re.split(f"({IMAGE})|{PART_END}", content) if piece] or [""]
    return [{"type": "image"} if p == IMAGE else {"type": "text", "text": p} for p in pieces]


def _mark_tags(messages: list[Message], images: int) -> None:
    prompts = [message for message in messages if message["role"] != "assistant"]
    if not any(_TAG in message["content"] for message in prompts):
        # As in TRL, images with no stated place come before the first question.
        for message in [message for message in prompts if message["role"] == "user"][:1]:
            message["content"] = _TAG * images + message["content"]
    for message in prompts:
        message["content"] = message["content"].replace(_TAG, IMAGE + PART_END)


def _column(record: Any) -> tuple[str, list[Any]]:
    """Returns the name of the record's column of images, and its images."""
    for name in _COLUMNS:
        value = _parsed(optional_field(record, name))
        if isinstance(value, dict) and isinstance(value.get("path"), list):
            # Older versions of `datasets` store a list of objects as an object of lists.
            value = [dict(zip(value, v, strict=True)) for v in zip(*value.values(), strict=False)]
        if listed := value if isinstance(value, list) else [value] if _given(value) else []:
            return name, listed
    return _COLUMNS[0], []


def _numbered_record(record: Any, fields: Fields, parts: list[Any]) -> Any:
    """Returns the record with a numbered mark for each image part, whose value joins `parts`."""
    if not isinstance(record, dict):
        return record
    names = [*fields.names, "history"]
    return {
        name: _numbered(value, parts, in_content=False) if is_wanted(name, names) else value
        for name, value in record.items()
    }


def _numbered(value: Any, parts: list[Any], *, in_content: bool) -> Any:
    before, result = len(parts), value if in_content else _parsed(value)
    if isinstance(result, list):
        items, result = [_numbered(item, parts, in_content=in_content) for item in result], []
        for item in items:
            result += [item, {"text": PART_END}] if in_content and _is_text(item) else [item]
    elif isinstance(result, dict) and not in_content:
        is_message = bool({"role", "from"} & {str(key).strip().casefold() for key in result})
        result = dict(result)
        for key, item in result.items():
            if not is_message or str(key).strip().casefold() in ("content", "value"):
                result[key] = _numbered(item, parts, in_content=is_message)
    elif isinstance(result, dict) and _is_image(result):
        parts.append(_given(result))
        result = {"type": "text", "text": f"{IMAGE}{len(parts) - 1}{PART_END}"}
    return result if len(parts) > before else value


def _is_text(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and bool(part.get("text")))


def _is_image(part: dict[str, Any]) -> bool:
    if kind := part.get("type"):
        return kind in ("image", "image_url", "input_image")
    return bool(part.get("image") or part.get("image_url"))


def _parsed(value: Any) -> Any:
    is_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return from_json_cell(value) if is_json else value


def _given(value: Any) -> Any:
    """Returns the path or the bytes inside a part or a `datasets` struct, or None if it is bare."""
    if not isinstance(value, dict):
        return value or None
    return value.get("bytes") or next(filter(None, map(_given, map(value.get, _VALUE_KEYS))), None)


def _value(given: Any) -> ImageValue:
    value = _given(given)
    if isinstance(value, bytes):
        return value
    if value is None:
        raise RecordError("an image in the record's list is null; give its path, or remove it")
    if not isinstance(value, str):
        raise RecordError(f"an image is {describe(value)}; expected a path, or the file's bytes")
    if value.startswith("data:") or _BARE_BASE64.fullmatch(value):
        try:
            return b64decode(value.rpartition(",")[2])
        except ValueError as error:
            raise RecordError(f"an image is not valid base64 ({error}); correct it") from None
    if value.startswith("file://"):
        return unquote(urlsplit(value).path)
    if re.match(r"\s*[a-zA-Z][\w+.-]+://", value):
        raise RecordError(
            f"the image {value[:80]!r} is not fetched; download it, and give its path instead"
        )
    return value
