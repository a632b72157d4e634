"""Decodes the Arrow values that differ from their JSON originals.

`datasets` stores values as JSON text wherever the records differ in their keys or types.
"""

import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from .records import from_json_cell

_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')


def decoder(kind: pa.DataType, name: str = "") -> Callable[[Any], Any] | None:
    """Returns a function that decodes the JSON and maps in a value of this type, if it has any."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _message_body if name in ("content", "value") else from_json_cell
    if pa.types.is_map(kind):
        item = decoder(kind.item_type) or (lambda value: value)
        return lambda pairs: pairs and {str(key): item(value) for key, value in pairs}
    if pa.types.is_struct(kind):
        inner = {
            field.name: decode for field in kind if (decode := decoder(field.type, field.name))
        }
        if inner:
            return lambda value: value and value | {k: f(value[k]) for k, f in inner.items()}
    elif pa.types.is_nested(kind) and (element := decoder(kind.field(0).type)):
        return lambda values: values and [element(value) for value in values]
    return None


def _message_body(stored: str | None) -> Any:
    """`datasets` stores a text that is itself valid JSON, such as a tool's result, unquoted.

    It writes objects with no spaces, which tells most such texts from them.
    """
    value = from_json_cell(stored)
    first = value[0] if isinstance(value, list) and value else None
    if not stored or value is None or isinstance(value, str):
        return value
    if isinstance(first, dict) and "type" in first:  # content parts
        return value
    is_object = isinstance(first or value, dict) and not re.search(
        r"\s", _JSON_STRING.sub("", stored)
    )
    return value if is_object else stored
