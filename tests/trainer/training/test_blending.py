"""Weights that follow a schedule or are edited, and sources that come and go."""

import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from heldout.trainer import Recipe, RunError, Trainer
from heldout.trainer.engine.engine import Engine
from heldout.trainer.setup.released import Precedent
from tests.runs import (
    assert_same_run,
    changed,
    records,
    save,
    state,
    tensors,
    tiny,
    train,
    write_texts,
)
from tests.trainer.command import heldout
from tests.trainer.saving.events import said

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[2] / "fixtures" / "released"


def numbered(folder, letter, count=60):
    """A source whose documents each fill one row, and say which they are."""
    return write_texts(folder / f"{letter}-rows.jsonl", [f"{letter}{k:014}" for k in range(count)])


def blended(values, folder, stop=None, **weights):
    sources = {
        name: {"path": numbered(folder, name[0]), "weight": w} for name, w in weights.items()
    }
    return changed(values, data={"train": sources}, training={"exit_interval": stop})


def trained_on(values):
    """Trains, and returns the documents that reached the model at each step."""
    steps, accumulate = [], Engine.accumulate

    def spy(engine, local_batch, plan):
        steps.append([bytes(row[1:].tolist()).decode() for row in local_batch.batch.inputs])
        return accumulate(engine, local_batch, plan)

    with patch.object(Engine, "accumulate", spy):
        train(values)
    return steps


def letters(steps):
    return [dict(Counter(document[0] for document in step)) for step in steps]


@pytest.fixture
def values(tmp_path):
    return tiny(tmp_path, training={"train_iters": 6, "micro_batch_size": 8})


def test_a_weight_holds_from_the_update_after_its_step(values, tmp_path):
    values = blended(values, tmp_path, x={0: 3, 4: 0}, y={0: 0, 2: 1})
    steps = trained_on(values)
    assert letters(steps) == [{"x": 8}] * 2 + [{"x": 6, "y": 2}] * 2 + [{"y": 8}] * 2
    assert len({document for step in steps for document in step}) == 48
    shares = [r["sources"]["y"]["weight"] for r in records(values, "train")]
    assert shares == [0, 0, 0.25, 0.25, 1, 1]
    assert records(values, "blend") == [
        {"kind": "blend", "step": 2, "weights": {"x": 0.75, "y": 0.25}},
        {"kind": "blend", "step": 4, "weights": {"x": 0, "y": 1}},
    ]


def test_an_edit_on_resume_is_the_same_change_scheduled(values, tmp_path):
    scheduled = blended(changed(values, run_dir=tmp_path / "s"), tmp_path, x=0.7, y={0: 0.3, 3: 2})
    train(scheduled)
    train(blended(values, tmp_path, stop=3, x=0.7, y=0.3))
    train(blended(values, tmp_path, x=0.7, y=2))
    assert_same_run(values, scheduled)
    assert state(values) == state(scheduled)


def test_a_source_that_is_added_retired_and_brought_back_keeps_its_place(values, tmp_path):
    alone = trained_on(blended(changed(values, run_dir=tmp_path / "alone"), tmp_path, x=1))
    scheduled = changed(values, run_dir=tmp_path / "scheduled")
    train(blended(scheduled, tmp_path, x={0: 1, 2: 0, 4: 1}, y={0: 0, 2: 1}))
    steps = []
    for weights in ({"x": 1}, {"y": 1}, {"x": 1, "y": 1}):
        steps += trained_on(blended(values, tmp_path, stop=2, **weights))
    assert letters(steps) == [{"x": 8}] * 2 + [{"y": 8}] * 2 + [{"x": 4, "y": 4}] * 2
    assert [d for step in steps for d in step if d[0] == "x"] == [d for s in alone[:3] for d in s]
    torch.testing.assert_close(tensors(values), tensors(scheduled), rtol=0, atol=0)


def test_a_lone_source_that_gets_a_name_in_a_blend_repeats_nothing(values, tmp_path):
    lone = changed(values, data={"train": numbered(tmp_path, "x")})
    whole = trained_on(changed(lone, run_dir=tmp_path / "whole"))
    steps = trained_on(changed(lone, training={"exit_interval": 2}))
    steps += trained_on(blended(values, tmp_path, xs=1, y=1))
    assert [d for step in steps for d in step if d[0] == "x"] == [d for s in whole[:4] for d in s]
    assert records(values, "train")[-1]["sources"]["xs"]["samples"] == 32


def test_a_source_may_take_the_name_of_one_that_was_never_used(values, tmp_path):
    steps = trained_on(values := blended(values, tmp_path, stop=3, x=1, y=0))
    steps += trained_on(changed(values, data={"train": {"y": values["data"]["train"]["x"]}}))
    assert len({document for step in steps for document in step}) == 48


def test_a_source_may_change_only_while_it_is_unused(values, tmp_path):
    values = blended(values, tmp_path, stop=2, x=1, y={0: 0, 2: 1})
    train(values)
    numbered(tmp_path, "y", 50)
    train(values)
    numbered(tmp_path, "y", 40)
    with pytest.raises(RunError, match=r"data.train.y has changed .* 8 of its samples"):
        train(values)


def test_a_new_holdout_of_files_that_were_trained_on_is_refused(values, tmp_path, capsys):
    train(values := blended(values, tmp_path, stop=2, x=1))
    source = values["data"]["train"]["x"] | {"holdout": 10}
    for name in ("x", "renamed"):
        with pytest.raises(RunError, match="trained on these files with another holdout"):
            train(split := changed(values, data={"train": {name: source}}))
    train(changed(split, run_dir=tmp_path / "b", checkpoint={"finetune_from": values["run_dir"]}))
    assert "holdout/renamed may hold documents that" in said(capsys)


def test_a_second_stage_knows_a_large_source_of_an_earlier_run(
    values, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("heldout.data.tokens.fingerprints._LARGE_DOCUMENTS", 0)
    with monkeypatch.context() as earlier:
        earlier.setattr("heldout.trainer.setup.job.Precedent", lambda: Precedent(behaviour=3))
        train(values := blended(values, tmp_path, stop=2, x=1))
    split = {"train": {"x": values["data"]["train"]["x"] | {"holdout": 10}}}
    second = {"run_dir": tmp_path / "b", "checkpoint": {"finetune_from": values["run_dir"]}}
    train(changed(values, data=split, **second))
    assert "holdout/x may hold documents that" in said(capsys)


def test_a_change_keeps_its_step_when_the_global_batch_changes(values, tmp_path):
    values = blended(values, tmp_path, stop=2, x={0: 1, 3: 0}, y={0: 0, 3: 1})
    train(values)
    smaller = {"global_batch_size": 2, "micro_batch_size": 2, "exit_interval": None}
    assert letters(trained_on(changed(values, training=smaller))) == [{"x": 2}] + [{"y": 2}] * 3


def test_epochs_are_counted_through_a_schedule(values, tmp_path):
    """60 rows of y: none in 2 steps, 2 a step for 3 steps, then 4 a step for 13.5."""
    values = changed(values, training={"train_iters": ..., "epochs": {"y": 1}})
    train(blended(values, tmp_path, x=3, y={0: 0, 2: 1, 5: 3}))
    assert state(values)["step"] == 19
    with pytest.raises(RunError, match="the weight of y is 0 for good"):
        train(blended(changed(values, run_dir=tmp_path / "b"), tmp_path, x=3, y={0: 1, 2: 0}))


def test_an_override_retires_a_source(values, tmp_path):
    path = save(blended(values, tmp_path, x=1, y=1), tmp_path / "r.yaml")
    assert list(Recipe.load(path, ["data.train.y=null"]).data.train) == ["x"]
    with pytest.raises(RunError, match="no such source"):
        Recipe.load(path, ["data.train.z=null"])


@pytest.mark.parametrize(
    ("override", "outcome"),
    [
        ("data.train.y.weight={0: 0, 1e3: 1, 2_000: 2}", {0: 0, 1000: 1, 2000: 2}),
        ("data.train.y.weight.50=3", {0: 1, 50: 3}),
        ("data.train.y.weight={0:0,800:0.5}", "^data.train.y.weight: '0:0' is not a step.*colon$"),
        ("data.train.y.weight={0: 0, 5: -1}", r"^data.train.y.weight.5: expected greater.*1\)$"),
        ("training.skip_spikes=5", "expected true or false or a mapping, such as {threshold"),
        ("training.skip_spikes.treshold=3", r"^training.skip_spikes.treshold: .*mean threshold\?$"),
        ("validation.sets.holdout/y.max_regression=1", "a held-out part takes no options"),
        ("validation.baseline_from=~no-such-user/a", "no user's home folder"),
    ],
)
def test_the_keys_as_people_type_them(values, tmp_path, override, outcome):
    path = save(blended(values, tmp_path, x=1, y=1), tmp_path / "r.yaml")
    if isinstance(outcome, dict):
        assert Recipe.load(path, [override]).data.train["y"].weight == outcome
    else:
        with pytest.raises(RunError, match=outcome):
            Recipe.load(path, [override])


def test_check_counts_the_scheduled_samples(values, tmp_path, capsys):
    values = blended(values, tmp_path, x=1, y={0: 0, 3: 1})
    assert heldout("check", save(values, tmp_path / "r.yaml")) == 0
    text = said(capsys)
    assert "trains for 0.6 epochs" in text and "trains for 0.2 epochs" in text


@pytest.mark.parametrize("parallelism", [{}, {"tp": 2}, {"pp": 2}])
def test_another_layout_resumes_a_blend_that_changed(values, tmp_path, parallelism):
    values = changed(values, training={"precision": "float64", "micro_batch_size": 2})
    weights = {"x": {0: 1, 1: 5}, "y": {0: 2, 4: 0.3}}
    whole = blended(changed(values, run_dir=tmp_path / "whole"), tmp_path, **weights)
    train(whole)
    train(blended(values, tmp_path, stop=3, **weights))
    train(changed(blended(values, tmp_path, **weights), parallelism=parallelism), ranks=2)
    assert_same_run(values, whole, tolerance=1e-9)


def test_a_released_run_takes_an_edit_and_a_new_name(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "text", tmp_path / "text"))
    run, recipe = {"run_dir": "run"}, Recipe.load("recipe.yaml").resolved()
    (old,) = recipe["data"]["train"].values()
    new = {"path": numbered(tmp_path, "x"), "weight": 1}
    with pytest.raises(RunError, match="To retire train from this run, give it weight: 0"):
        Trainer(Recipe.model_validate(changed(recipe, data={"train": {"x": new}}))).train()
    before = state(run)["consumed_train_samples"]
    train(changed(recipe, data={"train": {"x": new, "old": old | {"weight": 1}}}))
    sources = records(run, "train")[-1]["sources"]
    assert (sources["old"]["samples"], sources["x"]["samples"]) == (1.5 * before, 0.5 * before)
