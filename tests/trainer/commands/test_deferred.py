"""Sets that training leaves to `heldout score`."""

from pathlib import Path

import pytest

from heldout.trainer import Recipe, Trainer
from heldout.trainer.errors import RunError
from tests.runs import changed, curves, evaluate, save, tiny, train
from tests.trainer.command import heldout
from tests.trainer.commands.scoring import (
    KEPT,
    assert_as_if_there,
    history,
    pair,
    score,
    with_deferred,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("late", "changes", "steps"),
    [
        ({}, {"checkpoint": {"save_interval": 2, "keep_last": 1}}, [0, 4]),
        ({"eval_iters": 1}, {"validation": {"eval_global_batch_size": 5}}, None),
        ({"eval_iters": 1, "eval_window": "fixed"}, {}, None),
        ({"max_regression": 0.5}, {}, None),
        ({"eval_interval": 3}, {"checkpoint": KEPT | {"save_interval": 1}}, [0, 3, 4]),
        ({}, {"validation": {"eval_at_step_zero": False}}, [2, 4]),
    ],
    ids=["step 0 pruned", "rolling", "fixed", "budget", "own interval", "no baseline"],
)
def test_a_deferred_set_changes_no_training_and_is_scored_later(tmp_path, late, changes, steps):
    whole, without = pair(tmp_path, late, **changes)
    deferred = with_deferred(whole, tmp_path / "deferred")
    path = Path(whole["validation"]["sets"]["late"]["path"])
    hidden = path.rename(tmp_path / "elsewhere")
    train(without), train(deferred)
    assert curves(deferred) == curves(without)
    hidden.rename(path)
    assert heldout("score", deferred["run_dir"]) == 0
    assert_as_if_there(deferred, whole, steps=steps)


def test_a_run_whose_sets_are_all_deferred_has_a_baseline(tmp_path, capsys):
    whole, _ = pair(tmp_path, counts=())
    deferred = with_deferred(whole, tmp_path / "deferred")
    train(deferred)
    assert "warning" not in capsys.readouterr().out
    score(deferred)
    assert_as_if_there(deferred, whole)


def test_a_group_with_a_deferred_member_is_left_to_the_scorer(tmp_path):
    whole, _ = pair(tmp_path, validation={"groups": {"all": ["*"], "own": ["a", "b"]}})
    deferred = with_deferred(whole, tmp_path / "deferred")
    train(deferred)
    assert (list(history(deferred, "own")), history(deferred, "all")) == ([0, 2, 4], {})
    score(deferred)
    assert_as_if_there(deferred, whole, "all")


def test_a_deferred_set_that_awaits_its_files_or_its_scores_is_named(tmp_path, capsys):
    whole, _ = pair(tmp_path)
    values = with_deferred(whole, tmp_path / "deferred")
    hidden = (tmp_path / "late.jsonl").rename(tmp_path / "elsewhere")
    train(values)
    assert "warning: validation.sets.late: no file matches" in capsys.readouterr().out
    report = Path(values["run_dir"], "report.html")
    assert "not yet scored by <code>heldout score</code>: <bdi>late" in report.read_text()
    hidden.rename(tmp_path / "late.jsonl")
    score(values)
    assert "not yet scored" not in report.read_text()
    assert evaluate(values)["late"]["delta"] == pytest.approx(history(whole, "late")[4]["delta"])


def test_a_group_goes_on_when_a_resume_defers_a_new_member(tmp_path):
    changes = {"validation": {"groups": {"all": ["*"]}}, "training": {"exit_interval": 2}}
    whole, values = pair(tmp_path, **changes)
    train(whole), train(values)
    train(resumed := with_deferred(whole, values["run_dir"]))
    score(resumed)
    assert history(values, "all")[4]["loss"] == pytest.approx(history(whole, "all")[4]["loss"])


def test_a_mistake_in_a_deferred_group_stops_training_from_starting(tmp_path):
    whole, _ = pair(tmp_path)
    values = with_deferred(whole, tmp_path / "deferred")
    with pytest.raises(RunError, match='no set matches "typo"'):
        train(changed(values, validation={"groups": {"g": ["late", "typo"]}}))


@pytest.mark.parametrize(
    ("late", "changes", "key"),
    [
        ({}, {"checkpoint": {"keep_best": "late"}}, "checkpoint.keep_best"),
        ({}, {"validation": {"early_stopping": {"set": "late"}}}, "early_stopping"),
        ({}, {"checkpoint": {"keep_best": "g"}, "validation": {"groups": {"g": ["l*"]}}}, "best"),
        ({"split_by": "kind"}, {"checkpoint": {"keep_best": "late/x"}}, "keep_best"),
        ({"max_regression": 1}, {"validation": {"stop_on_regression": True}}, "stop_on_regression"),
        ({"max_regression": 1}, {"checkpoint": {"keep_best": "a"}}, "max_regression, with check"),
        ({"max_regression": 1, "protected_by": "train"}, {}, "late.protected_by"),
    ],
)
def test_no_rule_may_depend_on_a_deferred_set(tmp_path, late, changes, key):
    values = tiny(tmp_path, **changes)
    values["validation"]["sets"]["late"] = {"path": "late.jsonl", "deferred": True, **late}
    with pytest.raises(RunError, match=f"{key}.*: late is deferred"):
        Trainer(Recipe.model_validate(values)).train()


def test_eval_and_check_read_a_deferred_set(tmp_path, capsys):
    whole, _ = pair(tmp_path)
    deferred = with_deferred(whole, whole["run_dir"])
    assert evaluate(deferred)["late"]["loss"] == pytest.approx(history(whole, "late")[4]["loss"])
    assert heldout("check", save(deferred, tmp_path / "recipe.yaml")) == 0
    assert "0.00%  `heldout score` takes" in capsys.readouterr().out
