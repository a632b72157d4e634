"""LoRA, frozen weights and added tokens give one process's numbers on every layout."""

from datetime import timedelta

import pytest
import torch

from heldout.trainer import Recipe
from heldout.trainer.parallel.joining import join
from heldout.trainer.parallel.mesh import Mesh
from heldout.trainer.setup.engines import start_engine
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from tests.ranks import run_ranks
from tests.runs import assert_same_run, changed, records, tensors, train
from tests.trainer.engine.test_engine import train_compiled
from tests.trainer.model.transforms.test_lora import lora_run
from tests.trainer.parallel.test_layouts import LAYOUTS, awkward

pytestmark = pytest.mark.slow

TOKENS = ["ab", "a", "cd", "e "]  # "a" is on the first TP rank, and the new ones on the last
CHANGES = {
    "lora": {"lora": {"rank": 3}, "add_tokens": TOKENS, "attention_bias": True},
    "lora-untied": {"lora": {"rank": 3}, "add_tokens": TOKENS, "tie_word_embeddings": False},
    # The first pipeline stages have nothing to train.
    "freeze": {"freeze": ["*embed_tokens*", "layers.[0-3]", "*.input_layernorm"]},
}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    runs = {}
    for name, model in CHANGES.items():
        runs[name] = values = awkward(tmp_path_factory.mktemp(name), model=model)
        values["model"]["vocab_size"] = 261
        values["data"]["train"] = {"path": values["data"]["train"], "special_tokens": True}
        train(values)
    return runs


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("lora", "tp2-pp2-dp2"),
        ("lora", "hsdp-2x2"),
        pytest.param("lora-untied", "tp4-dp2", marks=pytest.mark.exhaustive),
        ("lora-untied", "interleaved-pp2"),
        pytest.param("freeze", "tp2-pp2-dp2", marks=pytest.mark.exhaustive),
        ("freeze", "interleaved-pp2"),
        ("freeze", "hsdp-2x2"),
    ],
)
def test_layout_gives_one_process_results(one_process, tmp_path, name, layout):
    ranks, parallelism = LAYOUTS[layout]
    values = changed(one_process[name], run_dir=tmp_path, parallelism=parallelism)
    train(values, ranks)
    assert_same_run(values, one_process[name], 1e-10)
    first, expected = tensors(values, step=0), tensors(one_process[name], step=0)
    torch.testing.assert_close(first, expected, rtol=0, atol=0)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_a_run_resumes_on_another_layout_with_recomputation(one_process, tmp_path, recompute):
    training = {"exit_interval": 2, "activation_checkpointing": recompute}
    values = changed(one_process["lora"], run_dir=tmp_path, training=training)
    train(changed(values, parallelism={"tp": 2}), 2)
    train(changed(values, parallelism={"pp": 2}), 2)
    assert_same_run(values, one_process["lora"], 1e-10)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_a_compiled_adapter_gives_the_same_results(tmp_path, backend):
    lora = {"rank": 4, "targets": ["q_proj", "down_proj"]}  # TP splits one each way
    _, eager = lora_run(tmp_path, model={"lora": lora}, training={"train_iters": 2})
    train(eager)
    compiled = changed(
        eager, run_dir=tmp_path / "b", training={"compile": True}, parallelism={"tp": 2}
    )
    run_ranks(2, train_compiled, compiled, backend, deadline=400)
    assert_same_run(compiled, eager, 1e-5)


def test_dropout_runs_under_tensor_parallelism(tmp_path):
    _, values = lora_run(tmp_path, model={"lora": {"dropout": 0.3}}, parallelism={"tp": 2})
    assert train(values, 2)["a"]["delta"] < -0.1


@pytest.mark.parametrize("name", ["gpt2", pytest.param("phi3", marks=pytest.mark.exhaustive)])
def test_a_transformers_model_gives_one_process_results(tmp_path, name):
    _, alone = lora_run(tmp_path, name, {"add_tokens": TOKENS})
    alone["data"]["train"] = {"path": alone["data"]["train"], "special_tokens": True}
    train(alone)
    values = changed(alone, run_dir=tmp_path / "b", parallelism={"dp_replicate": 2})
    train(values, 4)
    assert_same_run(values, alone, 1e-5)


def test_frozen_weights_stay_and_have_no_optimizer_state(one_process):
    values = one_process["freeze"]
    first, last = tensors(values, step=0), tensors(values)
    moved = {key.removeprefix("model.") for key in first if not first[key].equal(last[key])}
    assert moved == {"norm.weight"} | {
        key.removeprefix("model.") for key in first if ".4." in key and "input_" not in key
    }
    prefix = "optimizer.exp_avg."
    assert {key.removeprefix(prefix) for key in tensors(values, prefix)} == moved


def _dtypes(values, ranks):
    job = plan_job(Recipe.model_validate(values), ranks, UserParts(), training=True)
    with join(timedelta(minutes=1)) as world:
        parameters = start_engine(job, Mesh(world, job.layout), None).model.parameters
        return {name: parameter.dtype for name, parameter in parameters.items()}


@pytest.mark.parametrize(("name", "ranks"), [("llama", 1), ("llama", 2), ("phi3", 1), ("phi3", 2)])
def test_in_bf16_a_base_has_no_fp32_copy(tmp_path, name, ranks):
    _, exact = lora_run(tmp_path, name, {"add_tokens": TOKENS})
    values = changed(exact, run_dir=tmp_path / "b", training={"precision": "bf16"})
    dtypes = run_ranks(ranks, _dtypes, values, ranks)[0]
    assert {t for key, t in dtypes.items() if key.endswith("_proj.weight")} == {torch.bfloat16}
    assert {t for key, t in dtypes.items() if "lora" in key or "norm" in key} == {torch.float32}
    train(exact)
    train(values, ranks)
    for ours, theirs in zip(records(values), records(exact), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=0.03)
