"""Inference on real ranks: the same answers on every layout, and training left as it was."""

import json
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from heldout.trainer.devices.cpu import Cpu
from heldout.trainer.engine.backoff import Backoff, Cap, CapFiles
from heldout.trainer.engine.batch_plan import validation_plan
from heldout.trainer.engine.engine import Engine
from heldout.trainer.inference.inference import Inference
from heldout.trainer.inference.requests import Continuation, Decoding, Prompt
from tests.collectives import Collectives
from tests.ranks import run_ranks
from tests.runs import assert_same_run, changed, train
from tests.stand_in.gpu import stand_in_gpu
from tests.trainer import test_own_model as own
from tests.trainer.inference.asking import (
    ask,
    assert_answers,
    assert_likelihoods,
    decode,
    generated,
    ids,
    ignore,
    opened,
    recipe_for,
    some_continuations,
    some_prompts,
)
from tests.trainer.model.folders import exported, write_model

pytestmark = pytest.mark.slow

SAMPLED = Decoding(temperature=0.9, top_k=100, top_p=0.95, repetition_penalty=1.2)
LAYOUTS = [
    (3, {}),
    (2, {"tp": 2}),
    (2, {"pp": 2, "virtual_stages": 2}),
    (4, {"dp_replicate": 2}),
    (8, {"tp": 2, "pp": 2}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("layouts") / "model"
    return folder, write_model(folder, "mistral", num_hidden_layers=4, sliding_window=9)


def _ask_in_many_ways(values, continuations, prompts):
    # Small enough that a pass has several blocks of queries, and several chunks of logits.
    Cpu.queries_per_block, Cpu.logits_per_chunk = 8, 1000
    found, progress = {}, []
    with opened(values) as (inference, _):
        found["all"] = (
            inference.likelihoods(continuations, lambda *counts: progress.append(counts)),
            inference.generate(prompts, decode, ignore),
        )
        found["one"] = (
            inference.likelihoods(continuations[:1], ignore),
            inference.generate(prompts[:1], decode, ignore),
        )
        found["sampled"] = inference.generate(some_prompts(4, decoding=SAMPLED), decode, ignore)
    return found | {"progress": progress}


@pytest.mark.parametrize(("ranks", "parallelism"), LAYOUTS, ids=json.dumps)
def test_every_rank_gets_the_answers_of_transformers(model, ranks, parallelism):
    folder, reference = model
    continuations, prompts = some_continuations(reference), some_prompts(7)
    values = recipe_for(folder, parallelism=parallelism, validation={"eval_micro_batch_size": 1})
    found, *others = run_ranks(ranks, _ask_in_many_ways, values, continuations, prompts)
    assert all(other == found for other in others)
    assert_answers(found["all"], reference, continuations, prompts)
    assert_answers(found["one"], reference, continuations[:1], prompts[:1])
    assert found["sampled"] == ask(recipe_for(folder), [], some_prompts(4, decoding=SAMPLED))[1]
    assert found["progress"] == sorted(set(found["progress"]))
    assert found["progress"][-1] == (len(continuations), len(continuations))


def _train_and_ask(values, continuations, prompts):
    """Trains, asking after each update. Returns the last answers."""
    update, answers = Engine.update, []

    def update_and_ask(engine, *arguments):
        norm = update(engine, *arguments)
        plan, world = validation_plan(8, 2, None, engine.mesh.layout), engine.mesh.world
        backoff = Backoff(plan, Cap("", 2, True), None, world, CapFiles("", None))
        inference = Inference(engine, backoff, lambda: False)
        inference.generate(some_prompts(2, decoding=SAMPLED), decode, ignore)
        likelihoods = inference.likelihoods(continuations, ignore)
        answers.append((likelihoods, inference.generate(prompts, decode, ignore)))
        return norm

    with patch.object(Engine, "update", update_and_ask):
        train(values)
    return answers[-1]


ADAPTED = {"lora": {"rank": 2, "dropout": 0.1}, "add_tokens": ["<a>", "<b>", "<c>"]}


@pytest.mark.parametrize(
    ("family", "options", "ranks", "parallelism"),
    [
        ("llama", {}, 2, {}),
        ("llama", ADAPTED, 4, {"tp": 2, "pp": 2}),
        ("gpt2", ADAPTED, 2, {}),
    ],
    ids=["fsdp", "lora-tp-pp", "gpt2-lora-fsdp"],
)
def test_asking_between_steps_follows_the_weights_and_does_not_change_them(
    tmp_path, family, options, ranks, parallelism
):
    before = write_model(folder := tmp_path / "model", family, tie_word_embeddings=True)
    quiet = recipe_for(folder, options, parallelism=parallelism, training={"train_iters": 3})
    asked = changed(quiet, run_dir=tmp_path / "asked")
    continuations, prompts = some_continuations(before, 2), some_prompts(3)
    if options:
        continuations.append(Continuation(ids([5, 259]), ids([260, 258])))
    train(quiet, ranks)
    found = run_ranks(ranks, _train_and_ask, asked, continuations, prompts)[0]
    assert_same_run(asked, quiet)
    assert_answers(found, exported(tmp_path / "asked", tmp_path / "out"), continuations, prompts)


def _count_graphs(values, continuations):
    counts = []
    for name, run in [("quiet", train), ("asked", lambda v: _train_and_ask(v, continuations, []))]:
        torch.compiler.reset()
        counters.clear()
        with stand_in_gpu(exact_flash=True):
            found = run(changed(values, run_dir=f"{values['run_dir']}-{name}"))
        counts.append(counters["stats"]["unique_graphs"])
    return counts, found[0]


def test_a_compiled_run_compiles_nothing_more(tmp_path):
    before = write_model(folder := tmp_path / "model", "llama")
    training = {"train_iters": 2, "micro_batch_size": 8, "precision": "fp32", "compile": True}
    values = recipe_for(folder, training=training, validation={"sets": ...})
    continuations = some_continuations(before, 2)
    (((quiet, asked), found),) = run_ranks(1, _count_graphs, values, continuations)
    assert asked == quiet > 0
    assert_likelihoods(found, exported(tmp_path / "run-asked", tmp_path / "out"), continuations)


def _gathers_by_capacity(values, prompts):
    found = []
    with opened(values) as (inference, engine):
        for capacity in (2**30, 2**30 if dist.get_rank() else 1):
            with patch.object(Cpu, "capacity", capacity), Collectives() as seen:
                answers = inference.generate(prompts, decode, ignore)
            gathers = [c for c in seen.calls if c.group is engine.mesh.data_parallel.get_group()]
            found.append((len(gathers), answers))
    return found


def test_fsdp_gathers_the_weights_once_for_all_tokens_if_every_rank_has_room(model):
    folder, reference = model
    prompts = [Prompt(ids([1, 2]), 5)]
    for roomy, short in run_ranks(2, _gathers_by_capacity, recipe_for(folder), prompts):
        expected = [generated(reference, prompts[0])]
        assert roomy == (1 + 4, expected)  # the root, and each block
        assert short == (1 + 4 * (1 + 5), expected)  # one more pass measures the cache


def _stop_at_the_third_pass(values, continuations, prompts):
    calls = 0

    def interrupted():
        nonlocal calls
        calls += 1
        return bool(engine.mesh.world.highest(int(dist.get_rank() == 1 and calls in (3, 6))))

    with opened(values, interrupted=interrupted) as (inference, engine):
        stopped = inference.likelihoods(continuations, ignore)
        stopped = stopped, inference.generate(prompts, decode, ignore)
        return stopped, inference.generate(prompts, decode, ignore)


def test_an_interruption_gives_none_on_every_rank_and_leaves_nothing_behind(model):
    folder, reference = model
    requests = some_continuations(reference, 20), some_prompts(3)
    values = recipe_for(folder, validation={"eval_micro_batch_size": 1})
    expected = (None, None), [generated(reference, prompt) for prompt in requests[1]]
    assert run_ranks(2, _stop_at_the_third_pass, values, *requests) == [expected] * 2


def _ask_own_model(values, projection, continuations, prompts):
    torch.manual_seed(0)
    return ask(values, continuations, prompts, own.Model(projection), own.PLAN)


@pytest.mark.parametrize(
    ("projection", "ranks", "parallelism"), [(False, 2, {}), (True, 4, {"tp": 2, "pp": 2})]
)
def test_a_user_s_own_module_is_given_whole_sequences(tmp_path, projection, ranks, parallelism):
    rows = own.TOKENS[:5].numpy()
    continuations = [
        Continuation(ids(r[: i + 1]), ids(r[i + 1 : i + 3])) for i, r in enumerate(rows)
    ]
    prompts = [Prompt(ids(row[: i + 1]), 3) for i, row in enumerate(rows)]
    values = own.recipe(tmp_path, parallelism=parallelism, validation={"eval_micro_batch_size": 2})
    arguments = values, projection, continuations, prompts
    likelihoods, answers = run_ranks(ranks, _ask_own_model, *arguments)[0]

    torch.manual_seed(0)
    module = own.Model().double()

    def after(tokens):
        return module(torch.tensor([tokens]).long())[0][0, -1].log_softmax(-1)

    for request, found in zip(continuations, likelihoods, strict=True):
        context, (first, second) = request.context.tolist(), request.tokens.tolist()
        expected = after(context)[first] + after([*context, first])[second]
        assert found.log_probability == pytest.approx(expected.item(), abs=1e-10)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer == [after([*prompt.tokens, *answer[:i]]).argmax().item() for i in range(3)]
