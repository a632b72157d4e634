"""Whole runs of transformers models, with several axes and options at once."""

import pytest
from transformers import Qwen3Config

from heldout.trainer import Recipe, RunError
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from tests.every_family import tiny_models
from tests.ranks import run_ranks, try_ranks
from tests.runs import assert_same_run, changed, records, train
from tests.trainer.model.folders import (
    exported,
    loss_on_set_a,
    recent_transformers,
    starting_from,
    write_model,
)

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive


def tiny_run(tmp_path, family, model=None, **changes):
    tiny_models.write_tiny_model(family, folder := tmp_path / "model")
    if balanced := tiny_models.with_router_loss(folder, tmp_path / "balanced"):
        folder = balanced
    return starting_from(folder, model, optimizer={"lr": 1e-3}, **changes)


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        pytest.param(
            "gpt_oss",
            {"cp": 2, "ep": 4},
            {"tp": 2, "pp": 2},
            marks=[recent_transformers, exhaustive],  # test_expert_runs.py moves it too
        ),
        ("qwen3_moe", {"tp": 2, "ep": 2}, {"cp": 2, "pp": 2}),
        ("gemma2", {"cp": 2, "tp": 2}, {}),
    ],
)
def test_a_run_resumes_on_another_layout_and_its_export_loads(tmp_path, family, first, second):
    alone = tiny_run(tmp_path, family)
    train(alone)
    moved = changed(alone, run_dir=tmp_path / "moved", training={"exit_interval": 2})
    train(changed(moved, parallelism=first), 4)
    loss = train(changed(moved, parallelism=second), 4)["a"]["loss"]
    assert_same_run(moved, alone, 1e-5)
    assert loss == loss_on_set_a(exported(tmp_path / "moved", tmp_path / "out"))


@pytest.mark.parametrize(
    "family",
    ["gemma3_text", "phi", *(pytest.param(f, marks=exhaustive) for f in ("phi3", "qwen3_5_text"))],
)
def test_adapters_and_added_tokens_train_alike_under_tp_and_pp(tmp_path, family):
    alone = tiny_run(tmp_path, family, {"lora": {"rank": 2}, "add_tokens": ["ab"]})
    alone["data"]["train"] = {"path": alone["data"]["train"], "special_tokens": True}
    train(alone)
    split = changed(alone, run_dir=tmp_path / "split", parallelism={"tp": 2, "pp": 2})
    train(split, 4)
    assert_same_run(split, alone, 1e-5)


def _train_compiled(values):
    import torch

    compile_with = torch.compile
    torch.compile = lambda function: compile_with(function, backend="aot_eager")
    train(values)


@pytest.mark.parametrize("family", ["gemma2", pytest.param("qwen3_5_text", marks=exhaustive)])
def test_recomputed_and_compiled_stages_give_the_same_run(tmp_path, family):
    alone = tiny_run(tmp_path, family, training={"train_iters": 2})
    train(alone)
    options = {"activation_checkpointing": "full", "compile": True, "micro_batch_size": 2}
    fast = changed(alone, run_dir=tmp_path / "fast", training=options, parallelism={"pp": 2})
    run_ranks(2, _train_compiled, fast)
    assert_same_run(fast, alone, 1e-5)


def _train_with_a_plan_for_inference(values):
    plan = Qwen3Config.base_model_tp_plan
    Qwen3Config.base_model_tp_plan = {k: v for k, v in plan.items() if "q_norm" not in k}
    train(values)


def test_a_published_plan_that_gives_a_wrong_gradient_is_refused(tmp_path):
    write_model(folder := tmp_path / "model", "qwen3", head_dim=4)
    values = starting_from(folder, {"implementation": "transformers"}, parallelism={"tp": 2})
    for outcome in try_ranks(2, _train_with_a_plan_for_inference, values):
        assert isinstance(outcome.error, RunError), outcome.trace
        assert "changes the gradient of model.layers.1.self_attn.q_norm" in str(outcome.error)


def test_a_resume_may_change_the_weight_of_the_balancing_loss(tmp_path):
    steady = tiny_run(tmp_path, "qwen3_moe", training={"exit_interval": 2})
    edited = changed(steady, run_dir=tmp_path / "edited")
    for values in (steady, steady, edited):
        train(values)
    train(changed(edited, model={"config": {"router_aux_loss_coef": 0.3}}))
    before, after = (records(v, "train")[2]["aux"]["router_loss"] for v in (steady, edited))
    assert after == pytest.approx(3 * before)


def test_a_token_costs_the_flops_of_only_the_experts_that_it_is_sent_to(tmp_path):
    options = {"num_local_experts": 8, "num_experts_per_tok": 2}
    size = write_model(folder := tmp_path / "model", "mixtral", **options).num_parameters()
    job = plan_job(Recipe.model_validate(starting_from(folder)), 1, UserParts(), training=True)
    idle = 2 * 6 * 3 * 16 * 24  # in two layers, six experts of three matrices
    assert job.flops_per_token(size, 0) == pytest.approx(6 * (size - idle))
