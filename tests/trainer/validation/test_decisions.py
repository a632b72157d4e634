import json
import math

import pytest

from heldout.trainer import RunError, TrainState, ValidationConfig
from heldout.trainer.validation.decisions import Decisions
from heldout.trainer.validation.schedule import Schedule
from tests.runs import changed, records, state, tiny, train, write_texts

WHOLE = {"wiki": Schedule(), "code": Schedule()}


def decide(keep_best=None, schedules=WHOLE, budgets=None, **options):
    return Decisions(ValidationConfig(**options), keep_best, schedules, budgets or {})


def observe(decisions, run, **results):
    """One more step and its round. Each result is a loss, or a loss and a delta."""
    run.advance(1)
    pairs = {name: r if isinstance(r, tuple) else (r, None) for name, r in results.items()}
    decisions.observe(
        run,
        {n: {"set": n, "step": run.step, "loss": x, "delta": d} for n, (x, d) in pairs.items()},
    )
    return decisions.reason_to_stop(run)


def resumed(decisions, run, changed_sets=()):
    run = TrainState.from_json(json.loads(json.dumps(run.model_dump())))
    decisions.forget_changed(run, set(changed_sets))
    return run


def test_patience_runs_on_across_a_resume_and_the_first_stays_best():
    decisions, run = decide("wiki", early_stopping={"set": "wiki", "patience": 3}), TrainState()
    assert [observe(decisions, run, wiki=loss) for loss in (2.0, 2.1, 2.2)] == [None] * 3
    run = resumed(decisions, run)
    assert observe(decisions, run, wiki=2.3) == "wiki has not improved since step 1"
    assert (run.best.step, run.best.loss) == (1, 2.0)


@pytest.mark.parametrize(("second", "stops"), [(1.95, True), (math.nan, True), (1.85, False)])
def test_only_a_fall_of_min_delta_renews_patience(second, stops):
    decisions = decide(early_stopping={"set": "wiki", "patience": 1, "min_delta": 0.1})
    run = TrainState()
    observe(decisions, run, wiki=2.0)
    assert observe(decisions, run, code=9.0) is None  # not one of wiki's rounds
    assert bool(observe(decisions, run, wiki=second)) is stops


@pytest.mark.parametrize("code", [{"code": (3.0, 0.03)}, {"code": (3.0, math.nan)}, {}])
def test_a_step_not_shown_to_be_within_budget_cannot_be_the_best(code):
    decisions, run = decide("wiki", budgets={"code": 0.02}), TrainState()
    observe(decisions, run, wiki=2.0, code=(3.0, 0.02))
    assert observe(decisions, run, wiki=1.0, **code) is None
    assert run.best.step == 1


def test_a_budget_without_a_baseline_is_not_passed_over_in_silence(caplog):
    observe(decide(budgets={"code": 0.02}), TrainState(), code=3.0)
    assert "code has no baseline, so its max_regression cannot be checked" in caplog.text


@pytest.mark.parametrize(
    ("now", "changed_sets", "kept"),
    [
        ({}, [], True),
        ({"groups": {"g": ["code", "wiki"]}}, ["other"], True),
        ({}, ["code"], False),
        ({"groups": {"g": ["wiki"]}}, [], False),
        ({"groups": {"g": {"sets": ["*"], "average": "micro"}}}, [], False),
        ({"schedules": WHOLE | {"wiki": Schedule(limit=4)}}, [], False),
        ({"keep_best": "wiki"}, [], False),
    ],
)
def test_the_best_loss_is_kept_only_while_it_measures_the_same_thing(now, changed_sets, kept):
    before, run = {"keep_best": "g", "groups": {"g": ["*"]}}, TrainState()
    observe(decide(**before), run, g=2.0)
    assert bool(resumed(decide(**before | now), run, changed_sets).best) is kept


@pytest.mark.parametrize(
    "options",
    [
        {"keep_best": "wiki"},
        {"keep_best": "g", "groups": {"g": ["*"]}},
        {"early_stopping": {"set": "wiki"}},
        {"budgets": {"wiki": 0.1}},
    ],
)
def test_decisions_are_refused_on_a_rolling_window(options):
    with pytest.raises(RunError, match="wiki has a rolling window"):
        decide(schedules=WHOLE | {"wiki": Schedule(limit=4, rolling=True)}, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_best": "wikki"}, r"keep_best: .*\(there are: wiki, code\); did you mean wiki\?"),
        ({"early_stopping": {"set": "loss"}}, r"early_stopping: .*there are: wiki, code"),
        ({"groups": {"g": ["news/*"]}}, r'groups\.g: no set matches "news/\*"'),
        ({"groups": {"wiki": ["code"]}}, "a set has that name"),
        ({"schedules": {}, "skip_train": True}, "nothing to do"),
    ],
)
def test_a_name_that_matches_no_set_is_refused(options, message):
    with pytest.raises(RunError, match=message):
        decide(**options)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"schedules": {}, "eval_interval": 5}, "eval_interval will do nothing without sets"),
        ({"eval_window": "fixed"}, "eval_window does nothing without eval_iters"),
    ],
)
def test_an_option_with_nothing_to_act_on_gets_a_warning(options, warning, caplog):
    decide(**options)
    assert warning in caplog.text


def forgetting(tmp_path, **options):
    """Training on nothing but x improves set a, and harms set b, which has other letters."""
    values = tiny(tmp_path, training={"train_iters": 8}, validation={"eval_interval": 1})
    sets = values["validation"]["sets"]
    write_texts(values["data"]["train"], ["x" * 15] * 8)
    write_texts(sets["a"], ["x" * 15])
    sets["b"] = {"path": write_texts(sets["b"], ["xAxBxCxDxExFxGxH" + "IJKLMNOP" * 4]), **options}
    return values


@pytest.mark.slow
def test_an_early_stop_survives_a_resume_keeps_the_best_and_adds_no_round(tmp_path):
    values = changed(
        forgetting(tmp_path),
        optimizer={"lr": 0},
        training={"exit_interval": 4},
        validation={"eval_interval": 2, "early_stopping": {"set": "b", "patience": 3}},
        checkpoint={"keep_best": "b", "keep_last": 1},
    )
    sets = values["validation"]["sets"]
    sets["a"], values["validation"]["test"] = {"path": sets["a"], "eval_interval": 4}, sets["a"]
    for _ in range(3):
        train(values)
    assert [record["step"] for record in records(values, name="b")] == [0, 2, 4, 6]
    assert [record["step"] for record in records(values, name="a")] == [0, 4]
    assert [record["step"] for record in records(values, "test")] == [6]
    kept = sorted(path.name for path in (tmp_path / "run/checkpoints").glob("step-*"))
    assert kept == ["step-00000000", "step-00000006"]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [False, True])
def test_a_run_past_its_budget_warns_or_stops_and_its_best_is_within_it(tmp_path, capsys, stop):
    values = changed(
        forgetting(tmp_path, max_regression=0.1),
        optimizer={"lr": 0.1},
        validation={"stop_on_regression": stop},
        checkpoint={"keep_best": "a"},
    )
    train(values)
    deltas = [record["delta"] for record in records(values, name="b")]
    assert max(deltas) > 0.1
    first_over = next(step for step, delta in enumerate(deltas) if delta > 0.1)
    assert 0 < first_over < 8
    assert state(values)["step"] == (first_over if stop else 8)
    assert state(values)["best"]["step"] == first_over - 1
    assert "past its max_regression of 0.1" in capsys.readouterr().out
