"""Whole runs of a mixture of experts are the same run on every layout."""

import pytest
import torch

from heldout.trainer import Recipe
from heldout.trainer.commands.report import report
from heldout.trainer.parallel.mesh import Mesh
from heldout.trainer.setup.engines import start_engine
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from tests.runs import assert_same_run, changed, records, tensors, train
from tests.trainer.model.folders import exported, loss_on_set_a, starting_from, write_model
from tests.trainer.model.hf.mixtures import FAMILIES, joined

pytestmark = pytest.mark.slow

SAMPLES = {"prompts": ["ab"], "max_new_tokens": 3}  # one prompt, so that a replica has none


def recipe(folder, family, **changes):
    write_model(folder / "model", family, **FAMILIES[family])
    training = {"train_iters": 4, "global_batch_size": 5, "micro_batch_size": 2}
    values = starting_from(folder / "model", training=training, optimizer={"lr": 1e-3})
    return changed(values, **changes)


def test_run_that_moves_between_expert_layouts_is_the_same_run(tmp_path):
    whole = recipe(tmp_path, "gpt_oss", validation={"samples": SAMPLES})
    train(whole)
    moving = changed(whole, run_dir=tmp_path / "moving", training={"exit_interval": 1})
    for axes in [{"ep": 2}, {"ep": 2, "pp": 2}, {"ep": 4, "cp": 2}, {"ep": 2, "tp": 2}]:
        train(changed(moving, parallelism=axes), 4)
    assert_same_run(moving, whole, 1e-5)

    for record in records(moving, "train"):
        assert record["aux"]["router_loss"] > 0.5
        totals = {layer: sum(load) for layer, load in record["expert_load"].items()}
        assert totals == pytest.approx({"0": 1, "1": 1}, abs=1e-5)
    last = records(moving, "validation", "a")[-1]
    assert "aux" not in last
    report([tmp_path / "moving"])
    assert last["loss"] == loss_on_set_a(exported(tmp_path / "moving", tmp_path / "export"))


def test_adapter_under_ep_is_trained_on_the_frozen_routers_loss(tmp_path):
    alone = recipe(tmp_path, "mixtral", model={"lora": {"rank": 2}})
    spread = changed(alone, run_dir=tmp_path / "spread", parallelism={"ep": 2})
    train(alone)
    train(spread, 2)
    assert_same_run(spread, alone, 1e-5)

    unbalanced = changed(alone, run_dir=tmp_path / "unbalanced")
    write_model(
        tmp_path / "plain", "mixtral", **FAMILIES["mixtral"] | {"router_aux_loss_coef": 0.0}
    )
    train(changed(unbalanced, model={"from_pretrained": str(tmp_path / "plain")}))
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(tensors(unbalanced), tensors(alone))


def test_in_bf16_frozen_experts_have_no_fp32_copy(tmp_path):
    values = recipe(
        tmp_path, "gpt_oss", model={"lora": {"rank": 2}}, training={"precision": "bf16"}
    )
    job = plan_job(Recipe.model_validate(values), 1, UserParts(), training=True)
    with joined() as world:
        parameters = start_engine(job, Mesh(world, job.layout), None).model.parameters
    dtypes = {name.split(".")[-1]: p.dtype for name, p in parameters.items() if ".experts." in name}
    assert dtypes == {
        "gate_up_proj": torch.bfloat16,
        "down_proj": torch.bfloat16,
        "gate_up_proj_bias": torch.float32,
        "down_proj_bias": torch.float32,
    }
