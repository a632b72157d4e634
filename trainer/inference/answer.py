"""A prompt's answer while it is being generated, and the rules that end it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from .requests import Prompt, Tokens

Decode = Callable[[Sequence[int]], str]
_SPARE_TOKENS = 4  # so that a stop text does not begin in a split character or a trimmed space


@dataclass(eq=False)
class Answer:
    index: int  # of its prompt, among all the requests
    prompt: Prompt
    tokens: list[int] = field(default_factory=list)

    @property
    def sequence(self) -> Tokens:
        return np.concatenate([self.prompt.tokens, self.tokens]).astype(np.int32)

    @property
    def length(self) -> int:
        return len(self.prompt.tokens) + len(self.tokens)

    @property
    def longest_input(self) -> int:
        """The most tokens that the model will be given. The last new token is no input."""
        return len(self.prompt.tokens) + self.prompt.max_new_tokens - 1

    def has_ended(self, decode: Decode) -> bool:
        prompt, tokens = self.prompt, self.tokens
        if len(tokens) >= prompt.max_new_tokens:
            return True
        if not tokens:
            return False
        if tokens[-1] in prompt.stop_ids:
            return True
        if not (stops := prompt.stop_texts):
            return False
        # Decoding every answer whole at each step would take longer than a GPU's forward pass. But
        # how a token reads can depend on those before it, so the whole answer confirms a match.
        recent = tokens[-max(len(stop.encode()) for stop in stops) - _SPARE_TOKENS :]
        return _holds(decode(recent), stops) and _holds(decode(tokens), stops)


def _holds(text: str, stops: Sequence[str]) -> bool:
    return any(stop in text for stop in stops)
