"""Chooses each answer's next token from its logits, by the rules of transformers' `generate`."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .. import devices
from .answer import Answer
from .requests import Decoding, Tokens


def choose(logits: Tensor, answers: Sequence[Answer]) -> Tensor:
    """Returns the next token of each answer, which has that row of `logits`."""
    chosen, device = logits.argmax(-1), devices.of(logits.device)
    alike = defaultdict(list)
    for row, answer in enumerate(answers):
        decoding = answer.prompt.decoding
        if decoding.temperature or decoding.repetition_penalty != 1:
            alike[decoding].append(row)
    for decoding, listed in alike.items():
        rows, group = device.upload(torch.tensor(listed)), [answers[row] for row in listed]
        scores = logits[rows]
        if (penalty := decoding.repetition_penalty) != 1:
            seen = device.upload(_padded_with_repeats([answer.sequence for answer in group]))
            before = scores.gather(1, seen)
            scores.scatter_(1, seen, torch.where(before < 0, before * penalty, before / penalty))
        if decoding.temperature:
            draws = torch.tensor([_uniform(answer) for answer in group], dtype=torch.float64)
            chosen[rows] = _draw(probabilities(scores, decoding), device.upload(draws))
        else:
            chosen[rows] = scores.argmax(-1)
    return chosen


def probabilities(scores: Tensor, decoding: Decoding) -> Tensor:
    """Returns the distribution that is left after the temperature, top-k, top-p and min-p."""
    scores = scores / decoding.temperature
    if decoding.top_k:
        lowest = scores.topk(min(decoding.top_k, scores.shape[1])).values[:, -1:]
        scores = scores.masked_fill(scores < lowest, -math.inf)
    if decoding.top_p < 1:
        ascending, order = scores.sort(stable=True)
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - decoding.top_p
        dropped[:, -1] = False
        scores = scores.masked_fill(dropped.scatter(1, order, dropped), -math.inf)
    if decoding.min_p:
        lowest = scores.amax(-1, keepdim=True) + math.log(decoding.min_p)
        scores = scores.masked_fill(scores < lowest, -math.inf)
    return scores.softmax(-1, dtype=torch.float64)


def _uniform(answer: Answer) -> float:
    """A pure function of the prompt's seed and the token's index, so there is no state to keep."""
    return np.random.default_rng([len(answer.tokens), answer.prompt.seed % 2**64]).random()


def _draw(weights: Tensor, uniform: Tensor) -> Tensor:
    bounds = weights.cumsum(-1)
    tokens = torch.searchsorted(bounds, uniform[:, None] * bounds[:, -1:], right=True)[:, 0]
    return tokens.clamp(max=bounds.shape[1] - 1)  # logits that are NaN must still give a token


def _padded_with_repeats(sequences: Sequence[Tokens]) -> Tensor:
    longest = max(map(len, sequences))
    return torch.from_numpy(np.stack([np.resize(tokens, longest) for tokens in sequences])).long()
