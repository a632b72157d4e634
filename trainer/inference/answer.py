"""A prompt's answer while it is being generated."""

from dataclasses import dataclass, field

import numpy as np

from .requests import Decode, Prompt, Tokens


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
        is_full = len(self.tokens) >= self.prompt.max_new_tokens
        return is_full or self.prompt.has_stopped(self.tokens, decode)
