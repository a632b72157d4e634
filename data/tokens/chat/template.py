"""Runs a Jinja chat template, and keeps its own special tokens apart from those in messages."""

import json
import re
from datetime import date
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, NoReturn

import jinja2

from ...config import Source
from ...errors import DataError, RecordError
from ...reading.messages import Message
from ..tokenizer import Tokenizer
from .sandbox import BoundedSandbox

# Unicode keeps these noncharacters for a program's internal use.
OPEN, CLOSE = "\ufdd0", "\ufdd1"  # marks that show where text goes
_LITERAL = "\ufdd2"  # before a special token's spelling that must stay text
SPECIAL = "\ufdd3"  # before a spelling that must become the token
_RESERVED = re.compile("[\ufdd0-\ufdd3]")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def find_template(source: Source, tokenizer: Tokenizer) -> str | None:
    return choose_template(source.chat_template, tokenizer)


def choose_template(given: str | Literal[False] | None, tokenizer: Tokenizer) -> str | None:
    """Returns the Jinja text that the value of a `chat_template` key stands for."""
    if given is None:
        return tokenizer.chat_template
    if not given or "{{" in given or "{%" in given:
        return given or None
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError, RuntimeError) as error:
        raise DataError(
            f"chat_template is neither Jinja text nor a readable UTF-8 file ({error})"
        ) from None


def any_special_token(tokenizer: Tokenizer) -> re.Pattern[str]:
    spellings = sorted(tokenizer.special_ids, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, spellings)) or "(?!)")


def refuse_reserved(text: str) -> str:
    if found := _RESERVED.search(text):
        raise RecordError(f"a message holds the noncharacter U+{ord(found[0]):04X}; remove it")
    return text


class ChatTemplate:
    """A compiled chat template, with the special tokens of one tokenizer."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._sandbox = BoundedSandbox()
        self._template = _compile(source, self._sandbox)
        self._tokens = tokenizer.special_tokens
        self._special = any_special_token(tokenizer)
        self._spelled = re.compile(f"({_LITERAL}?)({self._special.pattern})")
        self.has_generation_tags = bool(_GENERATION_TAG.search(source))
        self.special_token = f"{SPECIAL}(?:{self._special.pattern})"  # a pattern, for rendered text
        self.eos = SPECIAL + tokenizer.decode([tokenizer.eos_id])

    def escape(self, value: Any) -> Any:
        """Returns `value` such that any special token spelled in it stays text when rendered."""
        if isinstance(value, str):
            return self._special.sub(lambda found: _LITERAL + found[0], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def render(
        self, messages: list[Message], variables: dict[str, Any], *, prompt: bool = False
    ) -> str:
        """Returns the template's text, with `SPECIAL` before each special token."""
        given = {"messages": messages, "add_generation_prompt": prompt}
        values = {**self._tokens, "tools": None, **variables, **given}
        try:
            text = self._sandbox.render(self._template, values)
        except Exception as error:  # A template is a program, and may fail in any way.
            cause = f"{error!s:.500}" or type(error).__name__
            raise RecordError(f"the chat template refuses this conversation: {cause}") from None
        return self._spelled.sub(lambda m: m[2] if m[1] else SPECIAL + m[2], text)

    def generation_starts(
        self, messages: list[Message], variables: dict[str, Any], text: str
    ) -> list[int]:
        """Returns where in `text` each `{% generation %}` block that holds anything begins."""
        if not self.has_generation_tags:
            return []
        marked = self.render(messages, variables | {"generation_marks": (OPEN, CLOSE)})
        pieces = marked.replace(OPEN + CLOSE, "").replace(CLOSE, "").split(OPEN)
        return list(accumulate(map(len, pieces[:-1]))) if "".join(pieces) == text else []


def _compile(template: str, environment: BoundedSandbox) -> jinja2.Template:
    """Compiles a chat template with the Jinja settings and helpers that transformers provides."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
        if ensure_ascii:
            text = text.replace("\\ufdd0", OPEN).replace("\\ufdd1", CLOSE)
        return text.replace("\\ufdd2", _LITERAL)

    def plain_jinja(tag: re.Match[str]) -> str:
        # Block tags at both ends keep the whitespace around the tag as it was.
        mark = f"{{{{ generation_marks[{int(bool(tag[2]))}] }}}}"
        return f"{tag[1]}if 1 %}}{mark}{{% endif{tag[3]}"

    environment.filters["tojson"] = tojson
    environment.globals["generation_marks"] = ("", "")
    environment.globals["raise_exception"] = raise_exception
    # The date is fixed, because today's date would change a set's tokens every day.
    environment.globals["strftime_now"] = date(2025, 1, 1).strftime
    try:
        return environment.bounded_template(_GENERATION_TAG.sub(plain_jinja, template))
    except jinja2.TemplateSyntaxError as error:
        raise DataError(f"line {error.lineno} of the chat template: {error.message}") from None
    except (RecursionError, SyntaxError, ValueError) as error:  # Jinja compiles it to Python.
        raise DataError(f"the chat template cannot be compiled: {error}") from None
