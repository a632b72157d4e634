"""Sampling against transformers' own logits processors."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from heldout.trainer.inference.answer import Answer
from heldout.trainer.inference.requests import Decoding, Prompt
from heldout.trainer.inference.sampling import choose, probabilities
from tests.trainer.inference.asking import (
    ask,
    decode,
    generated,
    ids,
    ignore,
    opened,
    recipe_for,
    some_prompts,
)
from tests.trainer.model.folders import write_model

pytestmark = pytest.mark.slow

LOGITS = 2 * torch.randn(6, 12, generator=torch.Generator().manual_seed(0))


def processed(logits, seen, decoding):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(decoding.repetition_penalty),
        transformers.TemperatureLogitsWarper(decoding.temperature),
        transformers.TopKLogitsWarper(decoding.top_k or 1000),
        transformers.TopPLogitsWarper(decoding.top_p),
        transformers.MinPLogitsWarper(decoding.min_p),
    ]
    return transformers.LogitsProcessorList(steps)(seen, logits.clone()).double().softmax(-1)


@pytest.mark.parametrize(
    "decoding",
    [
        Decoding(0.7),
        Decoding(1.0, top_k=3),
        Decoding(1.0, top_k=500),
        Decoding(2.0, top_p=0.6),
        Decoding(1.0, top_p=0.0),
        Decoding(1.5, min_p=0.2),
        Decoding(1.5, top_k=8, top_p=0.9, min_p=0.1),
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(decoding):
    expected = processed(LOGITS, torch.zeros(6, 1, dtype=torch.int64), decoding)
    torch.testing.assert_close(probabilities(LOGITS, decoding), expected)


@pytest.mark.parametrize("varied", ["seed", "index"])
def test_draws_follow_the_distribution(varied):
    decoding, count = Decoding(1.5, top_k=6, repetition_penalty=1.5), 3000
    prompt = Prompt(ids([0, 3, 3, 7]), count, decoding=decoding)
    answers = [
        Answer(0, replace(prompt, seed=i)) if varied == "seed" else Answer(0, prompt, [3] * i)
        for i in range(count)
    ]
    shares = choose(LOGITS[:1].expand(count, -1), answers).bincount(minlength=12) / count
    expected = processed(LOGITS[:1], torch.tensor([[0, 3, 7]]), decoding)[0]
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_a_greedy_answer_with_a_repetition_penalty_is_that_of_transformers(tmp_path):
    reference = write_model(folder := tmp_path / "model", "llama")
    prompts = [Prompt(ids([i]), 30, decoding=Decoding(repetition_penalty=2.0)) for i in range(3)]
    prompts.append(Prompt(ids([0]), 30))
    _, answers = ask(recipe_for(folder), [], prompts)
    assert answers == [generated(reference, prompt) for prompt in prompts]
    assert answers[0] != answers[-1]


def test_an_answer_depends_on_its_own_seed_and_on_no_neighbour_or_global_generator(tmp_path):
    write_model(folder := tmp_path / "model", "llama")
    prompts = some_prompts(decoding=Decoding(1.0))

    def global_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    with opened(recipe_for(folder)) as (inference, _):
        before = global_states()
        together = inference.generate(prompts, decode, ignore)
        assert global_states() == before
        assert together == [inference.generate([p], decode, ignore)[0] for p in prompts]
        assert inference.generate([replace(prompts[0], seed=-1)], decode, ignore) != together[:1]
