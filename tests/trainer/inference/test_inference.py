"""What inference costs, when it stops, and how it copes with little memory and with a GPU."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from heldout.trainer.devices.cpu import Cpu
from heldout.trainer.engine.forward import ModelWithLoss
from heldout.trainer.inference.requests import Continuation, Prompt
from heldout.trainer.model import tree_attention
from heldout.trainer.model.kv_cache import KVCache
from tests.runs import SIZES
from tests.stand_in.gpu import stand_in_gpu
from tests.trainer.inference.asking import (
    SEQ_LEN,
    ask,
    assert_answers,
    decode,
    generated,
    ids,
    ignore,
    likelihood,
    opened,
    recipe_for,
    some_continuations,
    some_prompts,
)
from tests.trainer.model.folders import write_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("inference") / "model"
    return folder, write_model(folder, "llama")


@contextmanager
def passes(fails=lambda number: False):
    """Yields a list of each forward pass's tokens. Those for which `fails` run out of memory."""
    forward, sizes = ModelWithLoss.forward, []

    def counted(stage, x):
        output = forward(stage, x)
        sizes.append(x.numel())
        if fails(len(sizes)):
            raise torch.OutOfMemoryError("injected")
        return output

    with patch.object(ModelWithLoss, "forward", counted):
        yield sizes


def test_nothing_is_run_for_no_requests_or_no_tokens(model):
    nothing = [Continuation(ids([1]), ids([]))], [Prompt(ids([1]), 0)]
    with passes() as sizes:
        assert ask(recipe_for(model[0]), [], []) == ([], [])
        assert ask(recipe_for(model[0]), *nothing) == ([(0.0, True)], [[]])
    assert sizes == []


def test_shared_examples_and_contexts_are_computed_once_however_long_a_row_may_be(model):
    requests = [
        Continuation(ids(range(100, 120), [question] * 5), ids([choice] * 3))
        for choice in range(4)
        for question in range(3)
    ]
    with passes() as sizes:
        found, _ = ask(recipe_for(model[0], data={"seq_len": 2048}), requests * 2, [])
    assert sizes == [20 + 3 * (5 + 4 * 2)]  # a choice's last token is no input
    assert found[:12] == found[12:]


def test_a_pass_holds_at_most_a_micro_batch_and_ends_between_questions(model):
    requests = [
        Continuation(ids([question] * 20), ids([choice] * 3))
        for question in range(7)
        for choice in range(4)
    ]
    with passes() as sizes:
        ask(recipe_for(model[0]), requests, [])
    assert sizes == [3 * 28, 3 * 28, 28]
    with passes() as sizes:  # the budget of 80 tokens would end within the third question
        ask(recipe_for(model[0], data={"seq_len": 40}), requests, [])
    assert sizes == [2 * 28, 2 * 28, 2 * 28, 28]


def test_each_token_is_computed_once_and_an_ended_answer_s_slot_goes_to_the_next_prompt(model):
    folder, reference = model
    prompts = [Prompt(ids([i] * (24 - new)), new) for i, new in enumerate([20, 2, 3, 4, 5, 6])]
    caches, of = set(), KVCache.of

    def noted(cache, *arguments):
        caches.add((cache.slots, cache.length))
        return of(cache, *arguments)

    with passes() as sizes, patch.object(KVCache, "of", noted):
        _, answers = ask(recipe_for(folder), [], prompts)
    assert answers == [generated(reference, prompt) for prompt in prompts]
    assert sum(sizes) == 6 * 23 and len(sizes) == 20
    assert caches == {(2 * SEQ_LEN // 23, 23)}


def test_the_cache_takes_a_third_of_the_free_memory_at_most(model):
    folder, reference = model
    prompts = [Prompt(ids([i]), 10) for i in range(1, 9)]
    config = reference.config
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    capacity = 4 * reference.num_parameters() + 3 * 39 * per_token  # just short of four slots
    with (
        opened(recipe_for(folder)) as (inference, _),
        patch.object(Cpu, "capacity", capacity),
        passes() as sizes,
    ):
        answers = inference.generate(prompts, decode, ignore)
    assert answers == [generated(reference, prompt) for prompt in prompts]
    assert max(sizes) == 3


def test_masks_that_are_too_large_to_keep_give_the_same_answers(model, monkeypatch):
    monkeypatch.setattr(tree_attention, "_MOST_KEPT_MASK_VALUES", 0)
    folder, reference = model
    requests = some_continuations(reference), some_prompts()
    assert_answers(ask(recipe_for(folder), *requests), reference, *requests)


def test_one_long_prompt_does_not_keep_the_batch_small_for_the_short_ones(model):
    folder, reference = model
    prompts = [Prompt(ids([0] * 44), 4), *(Prompt(ids([i]), 4) for i in range(1, 21))]
    with passes() as sizes:
        _, answers = ask(recipe_for(folder), [], prompts)
    assert answers == [generated(reference, prompt) for prompt in prompts]
    assert sizes == [44, 1, 1, 1, 20, 20, 20, 20]


def test_an_answer_ends_with_the_token_that_completes_a_stop_text(model):
    folder, reference = model
    prompt = Prompt(ids([3, 4]), 10)
    whole = generated(reference, prompt)
    stopping = replace(prompt, stop_texts=("never", decode(whole[3:5])[1:-1]))
    in_the_prompt = replace(prompt, stop_texts=(decode([3, 4]),), stop_ids=(4,))
    assert ask(recipe_for(folder), [], [stopping, in_the_prompt])[1] == [whole[:5], whole]


def test_running_out_of_memory_half_way_loses_and_repeats_nothing(model):
    folder, reference = model
    continuations, prompts = some_continuations(reference, 40), some_prompts(12)
    automatic = {"eval_micro_batch_size": "auto", "eval_global_batch_size": 8}
    with opened(recipe_for(folder, validation=automatic)) as (inference, _):
        with passes(lambda number: number == 2) as sizes:
            likelihoods = inference.likelihoods(continuations, ignore)
        with passes(lambda number: number in (3, 6)) as more:
            answers = inference.generate(prompts, decode, ignore)
    assert len(sizes) > 2 and len(more) > 6
    assert_answers((likelihoods, answers), reference, continuations, prompts)


def test_an_error_leaves_the_model_in_training_mode(model):
    def broken(tokens):
        raise KeyError

    with opened(recipe_for(model[0])) as (inference, engine):
        with pytest.raises(KeyError):
            inference.generate([Prompt(ids([1]), 3, stop_texts=("x",))], broken, ignore)
        assert all(module.training for module in engine.model.stages[0].modules())
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("implementation", ["auto", "transformers"])
@pytest.mark.parametrize("card", ["cpu", "stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_device_is_exact_in_fp32_and_close_in_bf16(tmp_path, card, implementation):
    sizes = SIZES | {"hidden_size": 32, "initializer_range": 0.05}
    reference = write_model(folder := tmp_path / "model", "mistral", sizes=sizes, sliding_window=9)
    continuations, prompts, found = some_continuations(reference), some_prompts(), {}
    for precision in ("fp32", "bf16"):
        training = {"precision": precision}
        values = recipe_for(folder, {"implementation": implementation}, training=training)
        with stand_in_gpu() if card == "stand-in" else nullcontext():
            found[precision] = ask(values, continuations, prompts)
    assert_answers(found["fp32"], reference, continuations, prompts)

    likelihoods, answers = found["bf16"]
    errors = [
        abs(entry.log_probability - likelihood(reference, request)[0]) / max(1, len(request.tokens))
        for entry, request in zip(likelihoods, continuations, strict=True)
    ]
    assert 1e-4 < max(errors) < 0.03  # bf16 rounds a logit of 4 by up to 0.016
    for prompt, answer in zip(prompts, answers, strict=True):  # rounding may break a near tie
        whole = torch.from_numpy(np.concatenate([prompt.tokens, answer[:-1]])).long()
        logits = reference(whole[None]).logits[0, len(prompt.tokens) - 1 :]
        assert (logits.amax(-1) - logits[range(len(answer)), answer]).max() < 0.06
