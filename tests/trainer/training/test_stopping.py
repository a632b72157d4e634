import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from heldout.trainer.engine.engine import Engine
from heldout.trainer.training import stopping
from tests.ranks import run_ranks, try_ranks
from tests.runs import assert_same_run, changed, records, state, tiny, train
from tests.trainer.saving.events import before_step, my_rank, said, train_signalled

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    values = tiny(
        folder,
        counts=(3, 12),
        training={"precision": "float64"},
        validation={
            "eval_micro_batch_size": 1,
            "groups": {"both": ["a", "b"]},
            "test": str(folder / "b.jsonl"),
        },
    )
    train(values)
    return values


@pytest.fixture
def values(undisturbed, tmp_path):
    return changed(undisturbed, run_dir=tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_one_rank_makes_all_save_and_exit_cleanly(values, undisturbed, number):
    run_ranks(2, train_signalled, values, 3, number, 1, deadline=60)
    assert state(values)["step"] == records(values)[-1]["step"] == 3
    train(values)
    assert_same_run(values, undisturbed, 1e-10)


def test_a_second_ctrl_c_does_not_wait_and_the_handlers_are_put_back(values):
    before = [signal.getsignal(number) for number in stopping.SIGNALS]
    with before_step(1, lambda _: signal.raise_signal(signal.SIGINT)):
        with pytest.raises(KeyboardInterrupt):
            train_signalled(values, 1, signal.SIGINT)
        assert state(values)["step"] == 0
    assert [signal.getsignal(number) for number in stopping.SIGNALS] == before


def test_a_run_outside_the_main_thread_needs_no_signals(values, undisturbed):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(train, values).result()
    assert_same_run(values, undisturbed)


@contextmanager
def out_of_time_after(passes, rank):
    """One rank's clock jumps by a day during that validation pass, counted over the run."""
    score, count, late = Engine.score, 0, 0

    def counted(engine, *args):
        nonlocal count, late
        count += engine.passes_at_once  # under PP one call makes several
        if count >= passes and my_rank() == rank:
            late = 86_400
        return score(engine, *args)

    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + late)
    with patch.object(Engine, "score", counted), patch.object(stopping, "time", clock):
        yield


def train_out_of_time(values, passes, rank=0):
    with out_of_time_after(passes, rank):
        train(changed(values, training={"exit_duration_in_mins": 600}))


def rows_of(values):
    return [records(values, "validation", name)[0]["samples"] for name in "ab"]


@pytest.mark.parametrize("step", [0, 2, 4])
def test_a_stop_inside_a_round_keeps_the_finished_sets_and_the_resume_completes_it(
    values, undisturbed, step, capsys
):
    (a, b), rounds = rows_of(undisturbed), step // 2
    train_out_of_time(values, rounds * (a + b) + a + 2)
    assert f"Stopping at step {step} for exit_duration_in_mins" in said(capsys)
    assert [r["set"] for r in records(values) if r["step"] == step and "set" in r] == ["a"]
    counters = state(values)["consumed_valid_samples_per_set"]
    assert counters == {"a": (rounds + 1) * a, "b": rounds * b}
    train(values)
    assert_same_run(values, undisturbed)
    assert state(values) == state(undisturbed)


def test_a_stop_inside_the_test_set_leaves_it_to_the_resume(values, undisturbed):
    train_out_of_time(values, 3 * sum(rows_of(undisturbed)) + 2)
    assert (state(values)["step"], records(values, "test")) == (4, [])
    train(values)
    assert_same_run(values, undisturbed)


@pytest.mark.parametrize("parallelism", [{}, {"pp": 2}])
def test_one_ranks_clock_stops_all_inside_a_round(values, undisturbed, parallelism):
    divided = changed(values, parallelism=parallelism)
    run_ranks(2, train_out_of_time, divided, rows_of(undisturbed)[0] + 1, 1, deadline=60)
    assert [record["set"] for record in records(values)] == ["a"]
    train(values)
    assert_same_run(values, undisturbed, 1e-10)


def test_a_dead_rank_ends_the_others(values):
    outcomes = try_ranks(3, train_signalled, values, 2, signal.SIGKILL, 1, deadline=90)
    assert [outcome.exit_code for outcome in outcomes] == [1, -signal.SIGKILL, 1]


def _train_with_rank_1_stuck(values, given_up):
    def stuck(stepper):
        while not given_up.exists():
            time.sleep(0.05)

    try:
        with before_step(2, stuck, rank=1):
            train(values)
    finally:
        given_up.touch()


def test_a_stuck_rank_ends_the_job_after_the_timeout(values, tmp_path):
    values = changed(values, parallelism={"distributed_timeout_minutes": 0.15})
    first, stuck = try_ranks(2, _train_with_rank_1_stuck, values, tmp_path / "flag", deadline=90)
    assert "timed out" in str(first.error).lower() and stuck.exit_code
