"""Finds the fields of a record that belong to its conversation, but are not read.

Datasets also carry ids, labels and provenance, which are no loss. A field counts as content if its
name says so, or if it holds messages or prose, and only if its text is not in the conversation.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from ..errors import Notice
from .headers import is_wanted
from .messages import NEEDS_PROCESSOR, holds_messages
from .records import quoted, strings_in

_METADATA = re.compile(
    r"(^|_)(u?u?id|idx|index|key|hash|url|link|path|source|origin|dataset|subset|split|title|"
    r"author|licen[cs]e|lang|language|category|topic|domain|type|tag|label|score|rating|quality|"
    r"model|meta|metadata|info|note|comment|time|timestamp|date|created|at|version|count|length|"
    r"token|reason)s?$|^(meta|metadata|num|n|is|has)_"
)
_CONTENT = re.compile(
    r"(^|_)(system|prompt|instruction|input|context|history|question|answer|response|output|"
    r"completion|chosen|rejected|solution|reasoning|thinking|thought|rationale|tool|function|"
    r"document)s?$"
)
_MEDIA = re.compile(r"(^|_)(image|img|picture|photo|audio|video)s?(_(path|url|file)s?)?$")
_PROSE_WORDS = 8


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s.-]+", "_", name.strip()).casefold()


@lru_cache(maxsize=1024)
def is_metadata(name: str) -> bool:
    return bool(_METADATA.search(_snake_case(name)) and not _MEDIA.search(_snake_case(name)))


def unread_fields(record: dict[str, Any], read: Sequence[str], text: str) -> Iterator[Notice]:
    """Yields a notice for each field outside `read` whose content is not in the rendered `text`."""
    for name, value in record.items():
        if not value or is_metadata(name) or is_wanted(name, read) or value in ("[]", "{}", "null"):
            continue
        is_named = any(pattern.search(_snake_case(name)) for pattern in (_CONTENT, _MEDIA))
        if holds_messages(value) and isinstance(value, list):
            is_named, value = True, [m.get("content") for m in value if isinstance(m, dict)]
        missing = [piece for piece in strings_in(value) if piece.strip() not in text]
        if any(is_named or len(piece.split()) >= _PROSE_WORDS for piece in missing):
            advice = (
                "if it is text that the model should see, list it in prompt_field or put it in a "
                "message"
            )
            if "image" in _snake_case(name):
                advice = f'{NEEDS_PROCESSOR}, and from a field such as "image" or "images"'
            yield Notice(f"the field {quoted(name)} is not read", advice)
