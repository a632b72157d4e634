"""Edits the bytes of a `tokenizer.json`: adds special tokens, and sets what starts a text.

A tokenizer's fingerprint is a hash of those bytes. So the edits are made here, and not by the
`tokenizers` library, whose way of writing JSON may change with its version.
"""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

_POST_PROCESSOR = re.compile(r'"post_processor"\s*:\s*')


class Edit(NamedTuple):
    """A replacement in a `tokenizer.json` that can be undone exactly."""

    old: str
    new: str

    def apply(self, definition: bytes) -> bytes:
        return definition.replace(self.old.encode(), self.new.encode(), 1)

    def undo(self, definition: bytes) -> bytes:
        return Edit(self.new, self.old).apply(definition)


def with_special_tokens(definition: bytes, ids: Mapping[str, int]) -> bytes:
    values = json.loads(definition)
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": i, "content": token, **plain, "special": True} for token, i in ids.items()]
    values["added_tokens"] = [*values.get("added_tokens", ()), *added]
    return json.dumps(values, ensure_ascii=False).encode()


def starting_with(definition: bytes, tokens: Mapping[str, int]) -> Edit:
    """Returns the edit after which the tokenizer puts `tokens`, and no others, around a text."""

    def sequence(name: str) -> list[object]:
        special = ({"SpecialToken": {"id": token, "type_id": 0}} for token in tokens)
        return [*special, {"Sequence": {"id": name, "type_id": 0}}]

    processor = {
        "type": "TemplateProcessing",
        "single": sequence("A"),
        "pair": sequence("A") + sequence("B"),
        "special_tokens": {t: {"id": t, "ids": [i], "tokens": [t]} for t, i in tokens.items()},
    }
    new, text = f'"post_processor": {json.dumps(processor)}', definition.decode()
    if key := _POST_PROCESSOR.search(text):
        return Edit(text[key.start() : json.JSONDecoder().raw_decode(text, key.end())[1]], new)
    return Edit("{", f"{{{new}, ")
