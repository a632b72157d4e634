"""Turns prompts into tokens by the rules of the harness's transformers model, `HFLM`.

As there, and unlike in a validation set, text that spells a special token becomes that token.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ...data.errors import DataError, RecordError
from ...data.tokens.chat.template import SPECIAL, ChatTemplate, choose_template
from ..inference.requests import Continuation, Tokens
from .task import Prompting

Messages = list[dict[str, str]]

_END_OF_MESSAGE = "\ufdd4"  # a noncharacter, which marks where an unfinished reply stops


class PromptEncoder:
    """Tokenises prompts and their continuations, adding BOS and cutting to fit `seq_len`."""

    def __init__(self, prompting: Prompting, add_bos_token: bool | None) -> None:
        self._prompting = prompting
        self._tokenizer = tokenizer = prompting.tokenizer
        self._adds_bos = prompting.adds_bos if add_bos_token is None else add_bos_token
        self._bos_text = tokenizer.special_tokens["bos_token"]
        named = tokenizer.id_of(self._bos_text)
        # What a text with no context is conditioned on.
        self.prefix = np.array([tokenizer.bos_id if named is None else named], np.int32)

    def encode(self, texts: Sequence[str], *, plain: bool = False) -> list[Tokens]:
        """Returns each text's tokens, after BOS if prompts take one, unless `plain`."""
        for text in texts:
            _refuse_surrogates(text)
        joined, lengths = self._tokenizer.encode(texts, special_tokens=True)
        if (highest := int(joined.max(initial=0))) >= self._prompting.vocab_size:
            raise RecordError(
                f"the token {self._tokenizer.decode([highest])!r} has the id {highest}, but the "
                f"model's vocab_size is {self._prompting.vocab_size}; remove it from the text"
            )
        pieces = np.split(joined.astype(np.int32), np.cumsum(lengths)[:-1])
        if plain or not self._adds_bos:
            return pieces
        bos = self._tokenizer.bos_id
        return [
            tokens if text.startswith(self._bos_text) else np.insert(tokens, 0, bos)
            for text, tokens in zip(texts, pieces, strict=True)
        ]

    def prompt(self, text: str, *, plain: bool = False) -> Tokens:
        (tokens,) = self.encode([text], plain=plain)
        return tokens if len(tokens) else self.prefix

    def continuations(self, pairs: Sequence[tuple[str, str]]) -> tuple[list[Continuation], bool]:
        """Encodes pairs of a context and what follows it. Also says whether any had to be cut."""
        # A context's trailing whitespace goes to the continuation, where a word's token has it.
        texts = [text for a, b in pairs if a for text in (a.rstrip(), a + b)]
        texts = list(dict.fromkeys(texts))  # A question's choices share their context.
        encoded = dict(zip(texts, self.encode(texts) if texts else (), strict=True))
        requests, was_cut = [], False
        for before, after in pairs:
            if before:
                context = encoded[before.rstrip()]
                tokens = encoded[before + after][len(context) :].copy()  # lets the whole text go
            else:
                (tokens,) = self.encode([after], plain=True)
                context = tokens[:0]
                tokens = tokens[1:] if np.array_equal(tokens[:1], self.prefix) else tokens
            room = self._room_for_context(tokens, after)
            was_cut |= len(context) > room
            requests.append(Continuation(context[-room:] if len(context) else self.prefix, tokens))
        return _with_own_contexts(requests), was_cut

    def _room_for_context(self, tokens: Tokens, text: str) -> int:
        seq_len = self._prompting.seq_len
        if not len(tokens):
            raise RecordError(
                f"the answer {text!r:.60} adds no token to its question; check that it is not "
                "empty, and that target_delimiter sets it apart"
            )
        if len(tokens) > seq_len:
            raise RecordError(
                f"the answer {text!r:.60} has {len(tokens):,} tokens, and only a question can be "
                f"cut to fit; raise data.seq_len from {seq_len}, or shorten the answer"
            )
        return seq_len + 1 - len(tokens)


def _with_own_contexts(requests: list[Continuation]) -> list[Continuation]:
    """Copies each distinct context once, since a slice would keep all of a batch's tokens alive."""
    copies = {request.context.tobytes(): request.context.copy() for request in requests}
    return [Continuation(copies[r.context.tobytes()], r.tokens) for r in requests]


def _refuse_surrogates(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RecordError(
            f"the text holds half of a character, {text[error.start]!r}; remove it"
        ) from None


def open_template(given: str | Literal[False] | None, prompting: Prompting) -> ChatTemplate:
    if not (source := choose_template(given, prompting.tokenizer)):
        raise DataError(
            "the tokenizer has no chat template; give one as chat_template, or ask in plain text"
        )
    return ChatTemplate(source, prompting.tokenizer)


def render_chat(template: ChatTemplate, messages: Messages, *, opens_reply: bool) -> str:
    """Returns the prompt for a new reply, or else for the rest of the last message."""
    if opens_reply:
        return template.render(list(messages), {}, prompt=True).replace(SPECIAL, "")
    *earlier, last = messages
    # The space after the mark shows whether the template trims the end of a message.
    marked = last | {"content": f"{last['content']}{_END_OF_MESSAGE} "}
    text = template.render([*earlier, marked], {}).replace(SPECIAL, "")
    start, mark, rest = text.rpartition(_END_OF_MESSAGE)
    if not mark:
        raise RecordError("the chat template leaves out the reply that the model is to continue")
    return start if rest.startswith(" ") else start.rstrip()
