"""The first rounds of the fault test. `scripts/fault_test.py` plays a thousand."""

from itertools import product

import pytest

from tests.disks import NoDiskError
from tests.faults.recipes import RUNS
from tests.faults.rounds import FAULTS, Round

pytestmark = pytest.mark.slow

SEEDS = range(7)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


def test_these_rounds_have_every_run_and_every_fault(tmp_path):
    rounds = [Round(tmp_path, seed) for seed in SEEDS]
    assert {trial.run for trial in rounds} == set(RUNS)
    assert {trial.first_fault for trial in rounds} == set(FAULTS)


def test_every_fault_meets_every_run_in_220_rounds(tmp_path):
    rounds = [Round(tmp_path, seed) for seed in range(220)]
    assert {(trial.run, trial.first_fault) for trial in rounds} == set(product(RUNS, FAULTS))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_disturbed_run_ends_bit_identical(folder, seed):
    trial = Round(folder, seed)
    try:
        trial.play()
    except NoDiskError as error:
        pytest.skip(str(error))
    assert trial.landed[0][0].kind == trial.first_fault
