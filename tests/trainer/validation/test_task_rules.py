"""Groups, keep_best, early stopping, budgets and steering on metrics where higher is better."""

import math

import pytest

from heldout.trainer import RunError
from tests.quizzes import quiz, with_tasks
from tests.runs import changed, records, state, train, write_texts
from tests.trainer.command import heldout

pytestmark = pytest.mark.slow

EACH_STEP = {"eval_interval": 1}


def both(folder, **rules):
    return {"rising": quiz(folder, "rising"), "falling": quiz(folder, "falling", **rules)}


def curve(values, name, field="value"):
    return [record[field] for record in records(values, name=name) if record["kind"] != "steering"]


@pytest.mark.parametrize("watched", ["rising", "rising/acc", "falling"])
def test_keep_best_keeps_the_first_step_with_the_highest_accuracy(tmp_path, watched):
    values = with_tasks(
        tmp_path, both(tmp_path), validation=EACH_STEP, checkpoint={"keep_best": watched}
    )
    train(values)
    name, best = f"{watched.partition('/')[0]}/acc", state(values)["best"]
    accuracies = curve(values, name)
    assert max(accuracies) > min(accuracies)
    assert (best["name"], best["value"]) == (name, max(accuracies))
    assert best["step"] == accuracies.index(max(accuracies))


def test_correcting_a_metrics_direction_on_a_resume_starts_keep_best_again(tmp_path):
    def recipe(higher_is_better, **changes):
        metrics = [{"metric": "acc", "higher_is_better": higher_is_better}]
        tasks = {"falling": quiz(tmp_path, "falling", metric_list=metrics)}
        return with_tasks(tmp_path, tasks, checkpoint={"keep_best": "falling"}, **changes)

    train(recipe(True, training={"exit_interval": 2}))
    assert state(recipe(True))["best"]["step"] == 0
    train(recipe(False))
    assert state(recipe(False))["best"]["step"] == 4


def test_early_stopping_watches_the_tasks_own_metric(tmp_path):
    stopping = {"early_stopping": {"set": "falling", "patience": 2}}
    tasks = both(tmp_path, metric="acc_norm")
    values = with_tasks(
        tmp_path, tasks, validation=EACH_STEP | stopping, training={"train_iters": 9}
    )
    train(values)
    accuracies, plateau = curve(values, "falling/acc_norm"), state(values)["plateau"]
    assert plateau["name"] == "falling/acc_norm"
    assert state(values)["step"] == accuracies.index(max(accuracies)) + 2 < 9


def test_a_budget_is_passed_by_a_fall_and_not_by_a_rise(tmp_path, capfd):
    tasks = both(tmp_path, max_regression=0.05)
    tasks["rising"]["max_regression"] = 0.05
    values = with_tasks(tmp_path, tasks, validation={"stop_on_regression": True})
    results = train(values)
    (warning,) = (line for line in capfd.readouterr().out.splitlines() if "warning" in line)
    fall = -results["falling/acc"]["delta"]
    assert results["rising/acc"]["delta"] > 0.05 < fall
    assert state(values)["step"] == 2
    assert f"falling/acc is {fall:.4f} below its baseline, past its max_regression" in warning
    assert "max_regression" not in results["falling/acc_norm"]


def test_export_says_which_task_kept_every_step_from_being_the_best(tmp_path, capfd):
    tasks = both(tmp_path, max_regression=0.01)
    values = with_tasks(tmp_path, tasks, checkpoint={"keep_best": "rising"})
    train(values)
    capfd.readouterr()
    assert heldout("export", values["run_dir"], tmp_path / "out", "--best") == 0
    said = " ".join("".join(capfd.readouterr()).split())
    assert "no trained step met the budget" in said
    assert "below its baseline" in said


def test_a_group_averages_the_metrics_that_its_tasks_watch(tmp_path):
    tasks = both(tmp_path, limit=10)
    groups = {"even": ["rising", "falling/acc"], "pooled": {"sets": ["*ing"], "average": "micro"}}
    results = train(with_tasks(tmp_path, tasks, validation={"groups": groups}))
    a, b = results["rising/acc"], results["falling/acc"]
    for field in ("value", "delta"):
        assert results["even"][field] == pytest.approx((a[field] + b[field]) / 2)
        assert results["pooled"][field] == pytest.approx((23 * a[field] + 10 * b[field]) / 33)
    spread = math.hypot(a["delta_stderr"], b["delta_stderr"]) / 2
    assert results["even"]["delta_stderr"] == pytest.approx(spread)
    assert (results["even"]["documents"], results["even"]["higher_is_better"]) == (33, True)


def test_a_falling_task_raises_the_share_of_its_source(tmp_path):
    tasks = both(tmp_path, max_regression=0.02, protected_by="capitals")
    values = with_tasks(tmp_path, tasks)
    capitals = write_texts(tmp_path / "capitals.jsonl", ["? YZZY ZYZZ YYZY"] * 20)
    blend = {
        "letters": {"path": values["data"]["train"], "weight": 0.98},
        "capitals": {"path": capitals, "weight": 0.02},
    }
    values = changed(values, data={"train": blend})
    train(values)
    raised = next(r for r in records(values, "steering") if r["action"] == "raise")
    assert raised["set"] == "falling/acc"
    assert raised["forecast"] < -0.02
    assert "falling/acc is at -0." in raised["reason"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"validation": {"groups": {"all": ["a", "*/acc"]}}},
            "groups.all: a and .* cannot be averaged",
        ),
        ({"checkpoint": {"keep_best": "rising/f1"}}, 'no set matches "rising/f1".*rising/acc'),
        ({"checkpoint": {"keep_best": "samples/1"}}, 'no set matches "samples/1"'),
    ],
)
def test_a_rule_that_cannot_work_is_refused_before_training(tmp_path, changes, message):
    with pytest.raises(RunError, match=message):
        train(with_tasks(tmp_path, **changes))
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
