"""Turns the recipe's sample prompts into requests. This needs no harness."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ...data.errors import DataError, RecordError
from ...data.tokens.chat.template import ChatTemplate
from ..errors import RunError
from ..inference.requests import Decoding, Prompt, Tokens
from .answers import cut_at, seed_of, without_stop_id
from .config import PromptMessage, SamplePrompts
from .encoding import PromptEncoder, open_template, render_chat
from .fingerprints import digest_requests
from .task import Prompting

_LABEL = "validation.samples"


@dataclass(frozen=True, eq=False)
class SamplePrompt:
    text: str  # as it is shown to the user
    request: Prompt
    fingerprint: str
    answer: Callable[[Sequence[int]], str]  # gives the text of the generated tokens


def open_samples(config: SamplePrompts, prompting: Prompting) -> list[SamplePrompt]:
    try:
        template = _template(config, prompting)
    except DataError as error:
        raise RunError(f"{_LABEL}: {error}") from None
    encoder = PromptEncoder(prompting, config.add_bos_token)
    decoding = Decoding(
        config.temperature, config.top_k, config.top_p, config.min_p, config.repetition_penalty
    )
    answer = partial(_answer, prompting, config.until)
    samples = []
    for number, prompt in enumerate(config.prompts, 1):
        try:
            tokens = _encode(prompt, template, encoder)
            _check_fit(len(tokens), config.max_new_tokens, prompting.seq_len)
        except RecordError as error:
            raise RunError(f"{_LABEL}: prompt {number}: {error}") from None
        # Seeded by its tokens, so that a prompt keeps its answer when others are added before it.
        seed = seed_of(prompting, tokens.tolist()) if config.temperature else 0
        request = Prompt(
            tokens, config.max_new_tokens, prompting.stop_ids, config.until, decoding, seed
        )
        samples.append(SamplePrompt(_shown(prompt), request, digest_requests([request]), answer))
    return samples


def _template(config: SamplePrompts, prompting: Prompting) -> ChatTemplate | None:
    if config.apply_chat_template is False or config.chat_template is False:
        return None
    if config.apply_chat_template or config.chat_template or prompting.tokenizer.chat_template:
        return open_template(config.chat_template, prompting)
    return None


def _encode(
    prompt: str | Sequence[PromptMessage], template: ChatTemplate | None, encoder: PromptEncoder
) -> Tokens:
    if template is None:
        if not isinstance(prompt, str):
            raise RecordError(
                "a conversation needs a chat template; set chat_template, or write it as text"
            )
        return encoder.prompt(prompt)
    turns = [PromptMessage(role="user", content=prompt)] if isinstance(prompt, str) else prompt
    messages = [turn.model_dump() for turn in turns]
    text = render_chat(template, messages, opens_reply=turns[-1].role != "assistant")
    return encoder.prompt(text, plain=True)


def _check_fit(length: int, max_new_tokens: int, seq_len: int) -> None:
    if length + max_new_tokens > seq_len:
        lower = f"lower max_new_tokens to {seq_len - length}" if length < seq_len else "shorten it"
        raise RecordError(
            f"its {length:,} tokens and max_new_tokens, {max_new_tokens:,}, do not fit in "
            f"data.seq_len, {seq_len:,}; {lower}, or raise data.seq_len"
        )


def _shown(prompt: str | Sequence[PromptMessage]) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{turn.role}: {turn.content}" for turn in prompt)


def _answer(prompting: Prompting, until: Sequence[str], tokens: Sequence[int]) -> str:
    """Special tokens inside an answer stay, since a user may be watching for added ones."""
    return cut_at(prompting.decode(without_stop_id(tokens, prompting)), until)
