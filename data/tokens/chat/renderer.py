"""Renders a conversation as text, and says where its replies are and what was lost on the way."""

from typing import Any, NamedTuple

from ...errors import Notice, RecordError
from ...reading.conversations import Conversation
from ...reading.messages import Message
from ...reading.records import quoted
from ...reading.unread import is_metadata
from ..tokenizer import Tokenizer
from .dialect import find_dialect
from .dropped import dropped_fields, dropped_pieces
from .marks import MarkedText
from .replies import Reply, ReplyFinder
from .template import SPECIAL, ChatTemplate, any_special_token

_UNCLOSED = Notice(
    "the chat template puts nothing after the last reply",
    "the model does not learn to stop there, unless chat_template ends each reply with a token",
)


class Rendered(NamedTuple):
    text: str
    replies: list[Reply]
    notices: list[Notice]


class TemplateRenderer:
    """With `special_tokens`, a special token that a message spells becomes that token."""

    def __init__(
        self, template: str, tokenizer: Tokenizer, special_tokens: bool, reads_images: bool = False
    ) -> None:
        self._template = ChatTemplate(template, tokenizer)
        self._dialect = find_dialect(self._template)._replace(reads_images=reads_images)
        self._finder = ReplyFinder(self._template, self._dialect)
        self._special_tokens = special_tokens
        processor = tokenizer.image_processor if reads_images else None
        self._named_tokens = (
            processor.named_tokens if processor else {}
        ) | tokenizer.special_tokens

    def render(self, conversation: Conversation) -> Rendered:
        messages = conversation.messages
        variables = self._escape(conversation.variables | {"tools": conversation.tools})
        marked = MarkedText(self._template, messages, self._named_tokens | variables, self._prepare)
        notices, spoiled = dropped_pieces(marked)
        notices += dropped_fields(self._template, marked)
        turns = [k for k, message in enumerate(messages) if _is_reply(message) and k not in spoiled]
        replies = list(self._finder.find(marked, turns))
        if replies and replies[-1].stop == len(marked.text):
            notices.append(_UNCLOSED)
        return Rendered(marked.text, replies, notices)

    def _prepare(self, message: Message) -> Message:
        prepared: Message = self._escape(self._dialect.spell(message))
        return prepared

    def _escape(self, value: Any) -> Any:
        return value if self._special_tokens else self._template.escape(value)


class PlainRenderer:
    """Joins a prompt and its completion with nothing between them, for want of a template."""

    def __init__(self, tokenizer: Tokenizer, special_tokens: bool) -> None:
        self._special = any_special_token(tokenizer) if special_tokens else None
        self._bos, self._eos = (tokenizer.decode([i]) for i in (tokenizer.bos_id, tokenizer.eos_id))

    def render(self, conversation: Conversation) -> Rendered:
        messages = conversation.messages
        lost = ["system"] if messages[0]["role"] == "system" else []
        messages = messages[len(lost) :]
        if [message["role"] for message in messages] != ["user", "assistant"]:
            raise RecordError("these messages need a chat template; set chat_template")
        lost += ["tools"] if conversation.tools else []
        kept = ("role", "content", "weight")
        lost += [key for m in messages for key in m if key not in kept and not is_metadata(key)]
        notices = [
            Notice(f"the field {quoted(name)} is dropped", "to keep it, set chat_template")
            for name in lost
        ]
        prompt, completion = (message["content"] for message in messages)
        if self._special:  # The encoder adds BOS and EOS.
            prompt, completion = (
                self._special.sub(SPECIAL + r"\g<0>", text)
                for text in (prompt.removeprefix(self._bos), completion.removesuffix(self._eos))
            )
        text = prompt + completion
        is_trained = _is_reply(messages[1]) and "tool_calls" not in messages[1]
        reply = Reply(len(prompt), len(prompt), len(text), len(text))
        return Rendered(text, [reply] if is_trained else [], notices)


def _is_reply(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight") != 0)
