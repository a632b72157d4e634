"""Steering in real runs: a model that knows one alphabet is trained on another."""

import random

import pytest

from heldout.trainer import RunError
from tests.runs import assert_same_run, changed, records, state, tiny, train, write_texts
from tests.trainer.saving.events import said

pytestmark = pytest.mark.slow

BUDGET = 0.3


def words(folder, name, letters, count):
    rng = random.Random(name)
    documents = ["".join(rng.choices(letters, k=rng.randint(10, 30))) for _ in range(count)]
    return write_texts(folder / f"{name}.jsonl", documents)


@pytest.fixture(scope="module")
def second_stage(tmp_path_factory):
    """The old text is of `ab` and the new of `abcdefgh`, so the model must trade them off."""
    folder = tmp_path_factory.mktemp("steering")
    old, new = words(folder, "old", "ab", 300), words(folder, "new", "abcdefgh", 300)
    sizes = {"global_batch_size": 16, "micro_batch_size": 8, "train_iters": 60}
    first = tiny(folder, data={"train": old}, training=sizes, validation=...)
    train(changed(first, optimizer={"lr": 3e-2}))
    protected = {"max_regression": BUDGET, "protected_by": "old"}
    return changed(
        first,
        data={
            "train": {"old": {"path": old, "weight": 0.02}, "new": {"path": new, "weight": 0.98}}
        },
        optimizer={"lr": 1e-2, "warmup_iters": 6, "schedule": "constant"},
        validation={
            "eval_interval": 6,
            "eval_at_step_zero": True,
            "eval_micro_batch_size": 8,
            "sets": {
                "kept": {"path": words(folder, "kept", "ab", 10), **protected},
                "learnt": words(folder, "learnt", "abcdefgh", 10),
            },
        },
        checkpoint={"finetune_from": first["run_dir"]},
    )


@pytest.fixture(scope="module")
def steered(second_stage):
    values = changed(second_stage, run_dir=second_stage["run_dir"] + "-steered")
    train(values)
    return values


@pytest.fixture
def values(second_stage, tmp_path):
    return changed(second_stage, run_dir=tmp_path / "run")


def with_options(values, **options):
    sets = values["validation"]["sets"]
    return changed(values, validation={"sets": sets | {"kept": sets["kept"] | options}})


def with_weight(values, weight):
    sources = values["data"]["train"]
    return changed(values, data={"train": sources | {"old": sources["old"] | {"weight": weight}}})


def test_a_set_that_would_pass_its_budget_twice_over_ends_within_it(steered, values):
    unsteered = train(with_options(values, protected_by=None))
    assert unsteered["kept"]["delta"] > 2 * BUDGET
    assert records(steered, "validation", "kept")[-1]["delta"] <= BUDGET
    assert records(steered, "validation", "learnt")[-1]["delta"] < -1


def test_the_share_comes_back_down_until_the_set_uses_its_budget(steered, values):
    longer = {"training": {"train_iters": 120}, "checkpoint": {"branch_from": steered["run_dir"]}}
    train(changed(values, **longer))
    changes = [record["delta"] for record in records(values, "validation", "kept")[-4:]]
    assert BUDGET / 3 < sum(changes) / 4 <= BUDGET


def test_each_decision_has_a_reason_and_holds_from_the_next_update(steered):
    decisions = {record["step"]: record for record in records(steered, "steering")}
    assert list(decisions) == [r["step"] for r in records(steered, "validation", "kept")][1:]
    assert {1, 2, 4, *range(6, 61, 6)} <= decisions.keys()
    share, expected = 0.02, 0
    for record in records(steered, "train"):
        assert record["sources"]["old"]["weight"] == pytest.approx(share)
        expected += 16 * share
        if decision := decisions.get(record["step"]):
            share = decision["weight"]
            assert f"{share:.1%}" in decision["reason"] and "budget of 0.3" in decision["reason"]
    assert record["sources"]["old"]["samples"] == pytest.approx(expected, abs=6)
    assert [r["step"] for r in records(steered, "validation", "learnt")] == list(range(0, 61, 6))


def test_a_resume_at_any_step_takes_the_same_decisions(steered, values):
    for stop in (1, 1, 1, 6, 7, 25, None):
        train(changed(values, training={"exit_interval": stop}))
    assert_same_run(values, steered)
    assert state(values) == state(steered)


def test_an_edited_weight_restarts_steering_and_removing_it_restores_the_recipes(values):
    values = changed(values, training={"exit_interval": 9})
    train(values)
    train(with_weight(values, 0.98))
    train(with_options(with_weight(values, 0.98), protected_by=None))
    shares = {r["step"]: r["sources"]["old"]["weight"] for r in records(values, "train")}
    assert shares[9] not in (0.02, 0.5) and shares[10] == shares[19] == shares[27] == 0.5
    assert {10, 11, 13} <= {record["step"] for record in records(values, "steering")}


def test_an_edit_to_another_source_keeps_and_logs_the_steered_share(values):
    train(values := changed(values, training={"exit_interval": 9}))
    sources = values["data"]["train"]
    train(changed(values, data={"train": sources | {"new": sources["new"] | {"weight": 5}}}))
    before, after = (r["sources"]["old"]["weight"] for r in records(values, "train")[8:10])
    assert records(values, "blend")[0]["weights"]["old"] == after == pytest.approx(before) != 0.02


def test_a_best_step_does_not_outlast_a_budget_that_it_would_not_meet(values, capsys):
    values = changed(values, training={"exit_interval": 6}, checkpoint={"keep_best": "learnt"})
    values = with_options(values, protected_by=None)
    for budget in (50, 40):
        train(with_options(values, max_regression=budget))
    assert state(values)["best"]["step"] == 12 and "starts again" not in said(capsys)
    train(values)
    assert state(values)["best"] is None and "Step 12 may be past a budget" in said(capsys)


def test_steering_does_not_change_a_length_in_epochs(values):
    values = changed(values, training={"train_iters": ..., "epochs": {"new": 0.5}})
    fixed = changed(with_options(values, protected_by=None), run_dir=values["run_dir"] + "-fixed")
    train(fixed)
    for stop in (8, None):
        train(changed(values, training={"exit_interval": stop}))
    assert state(values)["step"] == state(fixed)["step"] > 8


def test_extra_rounds_do_not_use_up_patience(values):
    train(changed(values, validation={"early_stopping": {"set": "kept", "patience": 2}}))
    assert state(values)["step"] == 12


def test_an_extra_round_counts_if_its_step_turns_out_to_be_the_last(values):
    values = changed(with_options(values, max_regression=50), checkpoint={"keep_best": "learnt"})
    train(changed(values, training={"exit_interval": 4}))
    train(changed(values, training={"train_iters": 4}))
    assert state(values)["best"]["step"] == 4
    assert [record["step"] for record in records(values, "steering")] == [1, 2, 4]


def test_a_source_that_joins_a_steered_one_gets_its_scheduled_share(values):
    sources = values["data"]["train"]
    late = sources | {"new": sources["new"] | {"weight": {0: 0, 3: 0.98}}}
    train(changed(values, data={"train": late}, training={"train_iters": 4}))
    assert [r["sources"]["new"]["weight"] for r in records(values, "train")] == [0, 0, 0, 0.98]


def test_replay_that_cannot_hold_the_budget_is_reported(values, tmp_path, capsys):
    sources = values["data"]["train"]
    useless = {"path": words(tmp_path, "useless", "wxyz", 100), "weight": 0}
    train(changed(values, data={"train": sources | {"old": useless}}))
    assert "no share of old can hold it" in said(capsys)
    last = records(values, "train")[-1]["sources"]
    assert last["new"]["weight"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda v: with_options(v, protected_by="olde"), r'no source is named "olde" .*old, new'),
        (lambda v: with_options(v, max_regression=None), "protected_by needs max_regression"),
        (lambda v: changed(v, validation={"eval_interval": None}), "needs eval_interval"),
        (lambda v: with_options(v, eval_iters=1), "rolling window"),
        (lambda v: with_weight(v, {0: 1, 5: 2}), "cannot both follow a schedule and be steered"),
        (lambda v: changed(v, data={"train": "a.jsonl"}), "needs a blend"),
    ],
)
def test_steering_that_cannot_work_is_refused(values, edit, cause):
    with pytest.raises((RunError, ValueError), match=cause):
        train(edit(values))


@pytest.mark.parametrize("parallelism", [{}, {"tp": 2}, {"pp": 2}])
def test_another_layout_keeps_the_decisions_taken_and_goes_on_alike(values, parallelism):
    values = changed(values, training={"precision": "float64", "train_iters": 14})
    whole = changed(values, run_dir=values["run_dir"] + "-whole")
    train(whole)
    train(changed(values, training={"exit_interval": 5}))
    train(changed(values, parallelism=parallelism), ranks=2)
    assert_same_run(values, whole, tolerance=1e-7)
