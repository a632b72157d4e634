import itertools
import math
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import numpy as np
import pytest

from heldout.trainer.tracking.measure import Measure
from heldout.trainer.tracking.record import read_records
from heldout.trainer.tracking.verdicts import Change, judge, threshold
from heldout.trainer.validation.records import group_fields
from heldout.trainer.validation.statistics import DocumentScores, estimate

ROOT = Path(__file__).parents[3]
simulation = SimpleNamespace(**run_path(str(ROOT / "scripts/simulate_verdicts.py")))
Case = simulation.Case
MANY = 10**12  # documents, so that the bars are the normal distribution's


def test_each_verdict_lowers_the_bar_for_the_rest():
    # Two-sided 5% shared by 3, 2 and 1 changes gives bars of 2.394, 2.241 and 1.960.
    def verdicts(*differences):
        return judge([Change(difference, 1, MANY) for difference in differences])

    assert verdicts(1.97, -2.40, 2.25) == ["worse", "better", "worse"]
    assert verdicts(1.97, -2.40, 2.23) == ["unclear", "better", "unclear"]
    assert verdicts(1.97, -2.39, 2.25) == ["unclear"] * 3


def test_a_change_that_cannot_be_tested_is_unclear_and_costs_the_others_nothing():
    untestable = [None, Change(-9, None, 1), Change(math.nan, 1, 9), Change(9, math.inf, 9)]
    assert judge([*untestable, Change(1.97, 1, MANY)]) == ["unclear"] * 4 + ["worse"]
    assert judge([Change(0, 0, 30), Change(-0.5, 0, 30)]) == ["unclear", "better"]
    assert judge([]) == []


def test_the_bar_is_students_t_widened_for_skew():
    assert threshold(25, 0.05) == pytest.approx(2.0639 * (1 + 5 * 1.96 / 15), rel=1e-4)


def test_a_released_record_gives_its_change_and_a_baseline_gives_none():
    records = read_records(ROOT / "tests/fixtures/released/text/run")
    first, *_, last = (record for record in records if record.get("set") == "prose")
    assert Change.of(first) is None
    assert Change.of(last) == Change(last["delta"], last["delta_stderr"], 5)


def test_a_group_whose_error_comes_from_a_tiny_set_counts_as_that_set():
    def member(documents, stderr):
        counts = dict.fromkeys(("documents", "whole_documents", "paired_documents"), documents)
        return counts | {"loss": 2, "stderr": 1, "delta": 1, "delta_stderr": stderr, "tokens": 9}

    fields = group_fields([member(3, 0.1), member(1000, 1e-6)], "macro")
    assert Change.of({"kind": "group", "step": 1} | fields).documents == pytest.approx(3)


def test_the_simulation_estimates_as_a_run_does():
    nats, lengths = simulation.documents(Case((7,), "skewed"), np.random.default_rng(0), 1, 7)
    ours = estimate(DocumentScores(np.arange(7), nats[0], lengths[0].astype(np.int64)))
    assert np.ravel(simulation.estimates(nats, lengths)) == pytest.approx([ours.mean, ours.stderr])


@pytest.mark.slow
@pytest.mark.parametrize("sets", [1, 5, 20, 500])
@pytest.mark.parametrize(
    "case",
    [Case((30,), "heavy-tailed"), Case(simulation.MIXED, "skewed"), Case((5,), "skewed", 1, True)],
    ids=["heavy-tailed", "skewed", "overlapping"],
)
def test_at_most_5_in_100_reports_of_unchanged_sets_have_a_verdict(case, sets):
    assert simulation.false_alarms(case, sets, 600)[0] <= 0.05


def test_holm_on_students_t_alone_would_not_do():
    assert simulation.false_alarms(Case((30,), "skewed"), 500, 50)[1] > 0.5


@pytest.mark.parametrize(("documents", "shift"), [(30, 4), (200, 1), (1000, 0.4)])
def test_real_changes_are_found_among_500_sets(documents, shift):
    assert simulation.found(Case((documents,)), 500, shift, 8) > 0.9


@pytest.mark.parametrize("tasks", [1, 57])
@pytest.mark.parametrize("questions", [2, 3, 5, 12, 30])
def test_tasks_whose_answers_are_coin_tosses_rarely_get_a_verdict(questions, tasks):
    # Each question is gained with probability 1/4 and lost with 1/4. Every outcome is counted.
    accuracy, alarms = Measure.of_metric("acc", True), 0.0
    others = [Change.in_measure(accuracy, 0, 0.1, questions)] * (tasks - 1)
    for gained, lost in itertools.product(range(questions + 1), repeat=2):
        if (same := questions - gained - lost) >= 0:
            moved = estimate(DocumentScores.of_values([1] * gained + [-1] * lost + [0] * same))
            change = Change.in_measure(accuracy, moved.mean, moved.stderr, questions)
            ways = math.comb(questions, gained) * math.comb(questions - gained, lost)
            alarms += (judge([change, *others])[0] != "unclear") * ways * 2**same / 4**questions
    assert alarms * tasks <= 0.05


def test_six_questions_that_all_flip_are_the_fewest_that_get_a_verdict():
    accuracy = Measure.of_metric("acc", True)
    found = [judge([Change.in_measure(accuracy, 1, 0, count)]) for count in (5, 6)]
    assert found == [["unclear"], ["better"]]
