"""Turns a source's records into documents: texts that are ready to be tokenised."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from ..config import Source
from ..errors import DataError, Notice, RecordError
from ..reading.conversations import conversation_of
from ..reading.files import DataFile
from ..reading.images import ImageValue, conversation_with_images, has_image_column, has_images
from ..reading.readers import read_records
from ..reading.records import (
    ALPACA,
    TEXT,
    Fields,
    candidate_fields,
    choose_fields,
    has_field,
    quoted,
    strings_in,
    text_of,
)
from ..reading.unread import unread_fields
from .chat.renderer import PlainRenderer, TemplateRenderer
from .chat.replies import Reply
from .chat.template import any_special_token, find_template, refuse_reserved
from .tokenizer import Tokenizer

_ALPACA_AS_TEXT = Notice(
    'the field "text" is read as plain text, prompts included, and not "instruction" and "output"',
    "to train on the replies alone, set prompt_field: [instruction, input] and completion_field: "
    "output; to keep the text, set text_field: text",
)
_IMAGE_BESIDE_TEXT = Notice(
    "the text is read without its image", "to train on both, write them as a conversation"
)


class Document(NamedTuple):
    text: str
    content: str  # what identifies it, whatever the template
    replies: Sequence[Reply] = ()
    notices: Sequence[Notice] = ()
    images: Sequence[ImageValue] = ()  # `text` has a placeholder for each


class DocumentReader:
    """Reads one source. The constructor reads its first record, which decides the fields to use."""

    def __init__(self, files: Sequence[DataFile], source: Source, tokenizer: Tokenizer) -> None:
        self.files, self.source, self.tokenizer = files, source, tokenizer
        self.columns = [name for fields in candidate_fields(source) for name in fields.names]
        self.columns += [source.split_by] if source.split_by else []
        self.fields, first = self._first_fields()
        self.is_chat = not self.fields.text
        self.template = find_template(source, tokenizer) if self.is_chat else None
        self.reads_images = False
        if self.fields.messages and self.template is None:
            raise DataError(
                "holds conversations, but the tokenizer has no chat template; set chat_template "
                "to a Jinja file, or use an instruction-tuned model's tokenizer"
            )
        is_alpaca = has_field(first, "instruction") and has_field(first, "output")
        is_default = not self.is_chat and not source.text_field
        self._always = [_ALPACA_AS_TEXT] if is_alpaca and is_default else []
        # One record may lack a field of a list, but a field that all of them lack is a mistake.
        listed = self.fields.text or self.fields.prompt
        self.listed_fields = listed if listed[1:] and listed != ALPACA.prompt else ()
        self._special = any_special_token(tokenizer)
        self._initials = {spelling[0] for spelling in tokenizer.special_ids}

    def choose(self, record: Any) -> Fields:
        return choose_fields(record, self.source)

    def records(self, file: DataFile) -> Iterator[tuple[int, Any]]:
        return read_records(file, self.source, self.columns, whole=self.is_chat)

    def cache_key(self) -> object:
        """Returns what decides how a file is read, besides the source's options."""
        # A template may use the special tokens by name, so they are among its inputs.
        template = self.template and [self.template, self.tokenizer.special_tokens]
        return [type(self).__name__, self.fields, self._always, template]

    def holds_images(self, files: Sequence[DataFile]) -> bool:
        """Reads as far as the first image. A bad record is left for tokenising to report."""
        records = (record for file in files for _, record in self.records(file))
        with suppress(RecursionError):
            return any(has_images(record, self.fields) for record in records)
        return False

    def read_images(self) -> None:
        """From now on, images are kept and not dropped, and the processor's template is used."""
        self.reads_images = True
        if self.source.chat_template is None:
            self.template = self.tokenizer.image_template

    def document(self, record: Any) -> Document | None:
        """Returns None for a null or empty record."""
        if self.is_chat:
            return self._conversation(record)
        if not (text := text_of(record, self.fields, self.source)):
            return None
        notices = self._always + self._spelled_tokens(text)
        if self.tokenizer.image_processor and has_image_column(record):
            notices.append(_IMAGE_BESIDE_TEXT)
        return Document(text, text, notices=notices)

    def refuse_unseen(self, fields: set[str]) -> None:
        """Raises if any of the `listed_fields` is in none of the source's records."""
        if fields:
            option = "prompt_field" if self.is_chat else "text_field"
            raise DataError(f"no record has the field {quoted(min(fields))}; correct {option}")

    def _first_fields(self) -> tuple[Fields, Any]:
        for file in self.files:
            if file.format == "text":
                break
            for line, record in read_records(file, self.source, self.columns):
                try:
                    if record is not None:
                        return self.choose(record), record
                except RecordError as error:
                    raise DataError(f"{file.path}:{line}: {error}") from None
        return TEXT, None

    @cached_property
    def _renderer(self) -> TemplateRenderer | PlainRenderer:
        special_tokens = bool(self.source.special_tokens)
        if self.template is None:
            return PlainRenderer(self.tokenizer, special_tokens)
        return TemplateRenderer(self.template, self.tokenizer, special_tokens, self.reads_images)

    def _conversation(self, record: Any) -> Document | None:
        images: list[ImageValue] = []
        if self.reads_images:
            as_text = self.source.special_tokens is False
            conversation, images = conversation_with_images(
                record, self.fields, tags_are_text=as_text
            )
        else:
            conversation = conversation_of(record, self.fields)
        if conversation is None:
            return None
        if images and self.template is None:
            raise RecordError("a conversation with images needs a chat template; set chat_template")
        parts = [conversation.messages, conversation.tools]
        content = json.dumps(parts, sort_keys=True, ensure_ascii=False, default=str)
        refuse_reserved(content)
        text, replies, notices = self._renderer.render(conversation)
        # Whoever names the fields beside a `text` has chosen not to read that.
        read = [*conversation.columns, "text", self.source.split_by or "text"]
        notices += [*conversation.notices, *unread_fields(record, read, text)]
        notices += self._spelled_tokens("\n".join(strings_in(parts)))
        return Document(text, content, replies, notices, images)

    def _spelled_tokens(self, text: str) -> list[Notice]:
        # Looking for a character is much faster than the pattern, and nearly always enough.
        if self.source.special_tokens is not None or not any(c in text for c in self._initials):
            return []
        if not (found := self._special.search(text)):
            return []
        advice = (
            f"set special_tokens: true to read {quoted(found[0])} and its like as tokens, or false "
            "to keep them as text"
        )
        return [Notice("a special token is spelled out and read as ordinary text", advice)]
