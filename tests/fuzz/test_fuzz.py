"""The quick, seeded part of scripts/fuzz.py, and the harness's own tests."""

import os
import random
import signal

import pytest

from heldout.data.errors import DataError
from tests.fuzz.harness import MEMORY_CAP, load_target, run_cases, target_names

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", target_names())
def test_each_input_gives_a_result_or_a_refusal(name, tmp_path):
    target = load_target(name)
    seeds = range(getattr(target, "QUICK_CASES", 100))
    outcomes = list(run_cases(name, target.case, seeds, tmp_path))
    assert [str(outcome) for outcome in outcomes if outcome.kind == "failure"] == []
    assert "result" in {outcome.kind for outcome in outcomes}


def refuse(message):
    raise DataError(message)


def refuse_once_memory_is_gone():
    try:
        bytearray(MEMORY_CAP + 2**28)
    except MemoryError:
        raise DataError("too large") from None


@pytest.mark.parametrize(
    ("fault", "kind", "said"),
    [
        (lambda: refuse("line 3 is not JSON"), "refusal", "line 3 is not JSON"),
        (lambda: refuse("x" * 5000), "failure", "5000 characters"),
        (lambda: {}["key"], "failure", "KeyError"),
        (signal.pause, "failure", "no answer"),
        (lambda: bytearray(MEMORY_CAP + 2**28), "failure", "MemoryError"),
        (refuse_once_memory_is_gone, "failure", "memory ran out"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "failure", "exit status -9"),
    ],
)
def test_a_fault_is_put_down_to_its_seed_and_later_cases_still_run(fault, kind, said, tmp_path):
    def case(rng, folder):
        (folder / "input").touch()
        if rng.random() == random.Random(1).random():
            fault()

    time_cap = 2 if fault is signal.pause else 60
    outcomes = list(run_cases("toy", case, range(3), tmp_path, time_cap))
    assert [(o.seed, o.kind) for o in outcomes] == [(0, "result"), (1, kind), (2, "result")]
    assert said in outcomes[1].detail
    kept = [path.parent.name for path in tmp_path.glob("*/input")]
    assert kept == (["toy-1"] if kind == "failure" else [])
