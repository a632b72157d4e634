from hypothesis import given
from hypothesis import strategies as st

from heldout.trainer.validation.schedule import Schedule


@given(st.none() | st.integers(1, 12), st.integers(0, 30), st.booleans(), st.integers(1, 25))
def test_the_forecast_of_rounds_is_the_number_that_fall_due(interval, start, baseline, iters):
    schedule = Schedule(interval, start, baseline)
    due = [step for step in range(iters + 1) if schedule.due(step, step == iters)]
    assert schedule.rounds(iters) == len(due)
    assert (0 in due, iters in due) == (baseline, True)


@given(st.integers(1, 12), st.integers(1, 20))
def test_rolling_rounds_visit_the_rows_in_turn_and_none_twice_in_a_round(rows, limit):
    schedule, seen = Schedule(limit=limit, rolling=True), []
    for _ in range(5):
        window = schedule.window(len(seen), rows)
        assert len(set(window)) == len(window) == min(rows, limit)
        seen += window
    assert seen == (list(range(rows)) * 5)[: len(seen)]


def test_a_start_too_large_for_a_float_leaves_only_the_baseline_and_the_last_round():
    assert Schedule(interval=2, start=10**400, baseline=True).rounds(10) == 2
