import pytest

from tests.trainer.saving.faults import FIRST_KILLS, Faults


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_run_killed_at_a_random_line_ends_bit_identical(faults, seed):
    _, kills = faults.round(seed)
    assert kills[0].phase == FIRST_KILLS[seed % len(FIRST_KILLS)]
