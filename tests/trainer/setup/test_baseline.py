"""Changes are measured from the model that the work began from, whatever came between."""

import shutil
from pathlib import Path

import pytest
import torch

from heldout.trainer import Recipe, RunError, Trainer
from tests.runs import changed, evaluate, records, tensors, texts, tiny, train, write_texts
from tests.trainer.command import heldout
from tests.trainer.saving.events import before_step, said

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[2] / "fixtures" / "released"


@pytest.fixture
def first(tmp_path):
    values = tiny(tmp_path, checkpoint={"keep_last": 1})
    train(values)
    return values


@pytest.fixture
def late(tmp_path):
    return write_texts(tmp_path / "late.jsonl", texts(6, seed="late"))


def stage(before, name, **validation):
    return changed(
        before,
        run_dir=Path(before["run_dir"]).with_name(name),
        checkpoint={"finetune_from": before["run_dir"]},
        validation={"baseline_from": before["run_dir"], **validation},
    )


def untrained_loss(values, path):
    """The loss of one file on the weights that `values` starts from."""
    only = {"sets": {"it": path}, "baseline_from": None}
    return evaluate(changed(values, run_dir=..., validation=only))["it"]["loss"]


def assert_measured_from(result, loss):
    assert result["delta"] == pytest.approx(result["loss"] - loss, abs=1e-5)


def test_a_second_stage_that_recovers_a_part_is_still_worse(tmp_path, capsys):
    other = write_texts(tmp_path / "other.jsonl", ["xyz" * 9] * 20)
    base = tiny(tmp_path, training={"train_iters": 30})
    train(base)
    harm = changed(stage(base, "harm", baseline_from=None), data={"train": other})
    harmed = train(harm)["a"]["delta"]
    repair = changed(stage(harm, "repair"), data=base["data"], training={"train_iters": 2})
    plain = train(changed(repair, run_dir=tmp_path / "plain", validation={"baseline_from": None}))
    capsys.readouterr()
    result = train(repair)["a"]
    assert plain["a"]["delta_high"] < 0 < result["delta_low"]
    assert result["delta"] == pytest.approx(harmed + plain["a"]["delta"], abs=1e-9)
    assert records(repair, "validation", "a")[0]["delta"] == pytest.approx(harmed, abs=1e-9)
    assert "better" not in said(capsys)


def test_a_third_stage_follows_the_second_to_the_origin_and_outlives_both(first, late):
    origin = records(first, "validation", "a")[0]["loss"]
    second = stage(first, "second")
    train(second)
    sets = {"renamed": first["validation"]["sets"]["a"], "late": late}
    third = stage(second, "third", sets=sets, eval_at_step_zero=False)
    train(changed(third, training={"exit_interval": 2}))
    for gone in (first, second):
        shutil.rmtree(gone["run_dir"])
    for results in (train(third), evaluate(third)):
        assert_measured_from(results["renamed"], origin)
        assert_measured_from(results["late"], untrained_loss(first, late))


def test_a_budget_is_measured_from_the_origin(first):
    """The first stage gained so much that an awful second one is still within the budget."""
    budgeted = {"a": {"path": first["validation"]["sets"]["a"], "max_regression": 0}}
    values = stage(first, "second", sets=budgeted, stop_on_regression=True, eval_interval=1)
    other = write_texts(Path(first["run_dir"]).with_name("other.jsonl"), ["xyz" * 9] * 20)
    train(changed(values, data={"train": other}, training={"train_iters": 60}))
    *within, last = records(values, "validation", "a")
    assert last["delta"] > 0 >= within[-1]["delta"] > within[0]["delta"]


@pytest.mark.parametrize("kind", ["export", "checkpoint"])
def test_a_model_is_scored_as_the_origin(first, tmp_path, kind):
    model = Path(first["run_dir"], "checkpoints/step-00000004")
    if kind == "export":
        model = tmp_path / "model"
        assert heldout("export", first["run_dir"], model) == 0
    values = changed(first, run_dir=tmp_path / "other", seed=1)
    measured = changed(
        values, run_dir=tmp_path / "measured", validation={"baseline_from": str(model)}
    )
    assert_measured_from(train(measured)["a"], records(first, "validation", "a")[-1]["loss"])
    train(values)
    torch.testing.assert_close(tensors(measured), tensors(values), rtol=0, atol=0)


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("start", ["seed", "checkpoint", "folder", "folder with an adapter"])
def test_a_set_added_later_is_scored_on_the_runs_first_weights(first, late, tmp_path, start, kept):
    values = changed(first, run_dir=tmp_path / "work", training={"exit_interval": 2}, seed=3)
    if start == "checkpoint":
        values = changed(values, checkpoint={"finetune_from": first["run_dir"]})
    elif start != "seed":
        assert heldout("export", first["run_dir"], tmp_path / "model") == 0
        lora = {"rank": 2} if "adapter" in start else None
        values["model"] = {"from_pretrained": str(tmp_path / "model"), "lora": lora}
    expected = untrained_loss(values, late)
    train(values := changed(values, checkpoint={"keep_every": 100 if kept else None}))
    assert_measured_from(
        train(changed(values, validation={"sets": {"new": late}}))["new"], expected
    )


def test_a_set_added_in_a_branch_is_measured_from_the_trunks_first_weights(first, late, tmp_path):
    values = changed(
        first,
        run_dir=tmp_path / "branch",
        training={"train_iters": 6},
        validation={"sets": {"late": late}},
        checkpoint={"branch_from": first["run_dir"]},
    )
    assert_measured_from(train(values)["late"], untrained_loss(first, late))


def test_a_branch_inherits_an_origin_and_a_resume_may_add_or_drop_one(first, tmp_path):
    origin, own = (records(first, "validation", "a")[k]["loss"] for k in (0, -1))
    second = changed(stage(first, "second"), training={"train_iters": 8, "exit_interval": 2})
    without = changed(second, validation={"baseline_from": None})
    assert_measured_from(train(without)["a"], own)
    assert_measured_from(train(second)["a"], origin)
    branch = changed(without, run_dir=tmp_path / "b", checkpoint={"branch_from": second["run_dir"]})
    for _ in range(2):
        assert_measured_from(train(branch)["a"], origin)
    assert_measured_from(train(without)["a"], own)


@pytest.mark.parametrize("fate", ["removed", "replaced"])
@pytest.mark.parametrize("start", ["checkpoint", "folder"])
def test_weights_that_are_gone_are_said_to_be(first, late, tmp_path, capsys, start, fate):
    def make_base(values):
        if start == "folder":
            assert heldout("export", values["run_dir"], tmp_path / "base") == 0
        else:
            shutil.copytree(Path(values["run_dir"], "checkpoints/step-00000004"), tmp_path / "base")

    make_base(first)
    work = changed(first, run_dir=tmp_path / "work")
    if start == "folder":
        work["model"] = {"from_pretrained": str(tmp_path / "base")}
    else:
        work = changed(work, checkpoint={"finetune_from": str(tmp_path / "base")})
    train(work)
    shutil.rmtree(tmp_path / "base")
    if fate == "replaced":
        make_base(work)
    sets = first["validation"]["sets"] | {"late": late}
    values = changed(stage(work, "next", sets=sets), model=...)
    results = train(values)
    assert "late: no baseline, as the origin" in said(capsys)
    assert results["late"]["delta"] is None and results["a"]["delta"] is not None
    budgeted = {"sets": {"late": {"path": late, "max_regression": 1}}}
    with pytest.raises(RunError, match=r"late: no baseline.*weights are gone.*base"):
        train(changed(values, run_dir=tmp_path / "budgeted", validation=budgeted))


def test_another_length_or_tokenizer_or_a_wrong_name_is_refused(first, tmp_path):
    values = stage(first, "second")
    with pytest.raises(RunError, match=r"baseline_from: .* another data.seq_len \(16, .* has 8"):
        train(changed(values, data={"seq_len": 8}))
    with pytest.raises(RunError, match=r"baseline_from: .* another data.tokenizer"):
        train(changed(values, model={"add_tokens": ["<new>"]}))
    assert heldout("export", first["run_dir"], tmp_path / "model") == 0
    model = {"baseline_from": str(tmp_path / "model")}
    with pytest.raises(RunError, match=r"baseline_from: .* another data.tokenizer"):
        train(changed(values, model={"add_tokens": ["<new>"]}, validation=model))
    with pytest.raises(RunError, match=r"baseline_from: .*nowhere is no run or model"):
        train(changed(values, validation={"baseline_from": str(tmp_path / "nowhere")}))


def test_a_released_run_can_be_an_origin(tmp_path, late, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED / "text", tmp_path / "text"))
    first = Recipe.load("recipe.yaml").resolved()
    whole = {"eval_iters": None, "eval_window": None, "groups": {}, "early_stopping": None}
    first = changed(first, validation=whole, checkpoint={"keep_best": None})
    shutil.rmtree("run/checkpoints/step-00000000", ignore_errors=True)
    results = train(stage(first, "second", sets={"late": late}))
    assert "no record of its first weights. Its recipe says the weights of seed" in said(capsys)
    assert_measured_from(results["late"], untrained_loss(first, late))


def test_an_own_model_and_loader_are_scored_on_the_kept_first_weights(tmp_path):
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Embedding(259, 8), torch.nn.Linear(8, 259))

    loader = [torch.arange(24).view(2, 12) + 90]
    first = tiny(tmp_path, model=..., checkpoint={"keep_every": 100})
    Trainer(Recipe.model_validate(first), model=model()).train()
    own = model()
    trainer = Trainer(
        Recipe.model_validate(stage(first, "second")), model=own, validation_loaders={"l": loader}
    )
    logits = own(loader[0][:, :-1]).flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, loader[0][:, 1:].flatten()).item()
    assert_measured_from(trainer.train()["l"], expected)


@pytest.mark.parametrize("parallelism", [{}, {"tp": 2}, {"pp": 2}])
def test_the_origin_is_scored_on_every_layout(first, late, parallelism):
    values = changed(stage(first, "second", sets={"late": late}), parallelism=parallelism)
    assert_measured_from(train(values, ranks=2)["late"], untrained_loss(first, late))


def test_eval_and_a_third_stage_follow_the_second_when_the_first_is_gone(first, tmp_path):
    origin = records(first, "validation", "a")[0]["loss"]
    second = stage(first, "second")
    train(second)
    shutil.rmtree(first["run_dir"])
    third = stage(second, "third")
    assert_measured_from(evaluate(third)["a"], origin)
    assert_measured_from(train(third)["a"], origin)


def test_a_checkpoint_knows_its_own_origin_whatever_the_run_did_later(first, tmp_path, capsys):
    own = records(first, "validation", "a")[-1]["loss"]
    sets = {"a": {"path": first["validation"]["sets"]["a"], "max_regression": 9}}
    second = changed(
        stage(first, "second", sets=sets),
        training={"train_iters": 6, "exit_interval": 2},
        checkpoint={"keep_every": 2, "keep_best": "a"},
    )
    train(without := changed(second, validation={"baseline_from": None}))
    for _ in range(2):  # a start that dies before it saves has not yet changed the baseline
        with before_step(3, lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            train(second)
        text = said(capsys)
        assert "another baseline after step 2" in text and "keep_best starts again" in text
    train(second)
    point = {"branch_from": f"{second['run_dir']}/checkpoints/step-00000002"}
    assert_measured_from(
        train(changed(without, run_dir=tmp_path / "b", checkpoint=point))["a"], own
    )
    capsys.readouterr()
    same = {"branch_from": first["run_dir"]}
    train(changed(stage(first, "same"), training={"train_iters": 5}, checkpoint=same))
    assert "another baseline" not in said(capsys)


def test_a_set_gets_its_baseline_once_the_weights_are_back(first, late, tmp_path):
    work = changed(stage(first, "work", baseline_from=None), training={"train_iters": 6})
    train(work := changed(work, training={"exit_interval": 2}))
    expected, work = untrained_loss(work, late), changed(work, validation={"sets": {"late": late}})
    shutil.move(first["run_dir"], tmp_path / "away")
    assert train(work)["late"]["delta"] is None
    shutil.move(tmp_path / "away", first["run_dir"])
    train(changed(first, validation={"sets": {"late": late}}))  # saves the same weights again
    assert_measured_from(train(work)["late"], expected)


def test_a_branch_takes_over_its_parents_baseline_without_a_warning(first, tmp_path, capsys):
    train(second := stage(first, "second"))
    start = {"branch_from": second["run_dir"], "finetune_from": None}
    train(changed(second, run_dir=tmp_path / "branch", checkpoint=start))
    assert "set aside" not in capsys.readouterr().out
    assert not (tmp_path / "branch" / "set-aside").exists()
    name = "documents/baseline-step-00000000.parquet"
    assert (tmp_path / "branch" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()
