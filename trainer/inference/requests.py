"""The two things that a model can be asked, as token ids. Nothing here imports torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Decode = Callable[[Sequence[int]], str]
_SPARE_TOKENS = 4  # so that a stop text does not begin in a split character or a trimmed space


@dataclass(frozen=True, eq=False)
class Continuation:
    """Asks how likely `tokens` are after `context`, which has at least one token.

    The last token is no input, so the two together have at most `seq_len` + 1.
    """

    context: Tokens
    tokens: Tokens


class Likelihood(NamedTuple):
    log_probability: float  # summed over the continuation's tokens
    is_greedy: bool  # whether each of them was the most likely token


@dataclass(frozen=True)
class Decoding:
    """How each new token is chosen. The names and their meanings are those of transformers."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True, eq=False)
class Prompt:
    """Asks for new tokens after `tokens`. With all of them, there are at most `seq_len`."""

    tokens: Tokens
    max_new_tokens: int
    stop_ids: tuple[int, ...] = ()
    stop_texts: tuple[str, ...] = ()  # the answer also ends once its text holds one of these
    decoding: Decoding = Decoding()
    seed: int = 0  # of this prompt's own draws, so that they do not depend on the batch or layout

    def has_stopped(self, answer: Sequence[int], decode: Decode) -> bool:
        """Returns whether the last token of `answer` is a stop id, or completes a stop text."""
        if not answer:
            return False
        if answer[-1] in self.stop_ids:
            return True
        if not (stops := self.stop_texts):
            return False
        # Decoding every answer whole at each step would take longer than a GPU's forward pass. But
        # how a token reads can depend on those before it, so the whole answer confirms a match.
        recent = answer[-max(len(stop.encode()) for stop in stops) - _SPARE_TOKENS :]
        texts = map(decode, (recent, answer))
        return all(any(stop in text for stop in stops) for text in texts)
