"""Size limits on input. Anything larger is refused, so that it cannot exhaust memory."""

import re

from ..errors import RecordError

# The tokenizer needs over a hundred bytes of memory for each character of one document.
MAX_DOCUMENT_CHARACTERS = 32_000_000
# A line or record holds more than its text: other fields, and JSON's escapes.
MAX_RECORD_CHARACTERS = 4 * MAX_DOCUMENT_CHARACTERS
MAX_RECORD_BYTES = 4 * MAX_RECORD_CHARACTERS  # in Parquet and Arrow, which hold UTF-8 and images
# Cells, keys and list entries. Three characters of JSON can take a hundred bytes once parsed.
MAX_RECORD_VALUES = 10_000_000
MAX_SPLIT_VALUES = 10_000

_JSON_PIECE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|([\[{])|([]}])|[^]\[{}",:\s]+')


def too_large(limit: int, unit: str, line: int | None = None) -> RecordError:
    return RecordError(f"a record is over the limit of {limit:,} {unit}; divide it", line)


def check_json_size(text: str, start: int = 0, line: int | None = None) -> None:
    """Raises if the JSON value at `start` holds too many values, without building any of them."""
    if len(text) - start <= MAX_RECORD_VALUES:
        return
    depth = values = 0
    for piece in _JSON_PIECE.finditer(text, start):
        is_closing = piece.lastindex == 2
        depth += (piece.lastindex == 1) - is_closing
        values += not is_closing
        if depth <= 0:
            return
        if values > MAX_RECORD_VALUES:
            raise too_large(MAX_RECORD_VALUES, "values", line)
