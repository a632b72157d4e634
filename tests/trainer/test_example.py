import runpy
import sys
from pathlib import Path

import pytest

from tests.ranks import run_ranks
from tests.runs import records

pytestmark = pytest.mark.slow
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "own_model.py")


def run_example(*arguments):
    sys.argv = [EXAMPLE, *arguments]
    runpy.run_path(EXAMPLE, run_name="__main__")


def test_the_example_learns_its_set_and_gives_the_same_results_under_tp_and_pp(tmp_path):
    results = []
    for ranks, layout in ((1, "{}"), (4, "{tp: 2, pp: 2}")):
        run_dir = tmp_path / str(ranks)
        run_ranks(ranks, run_example, str(run_dir), f"parallelism={layout}")
        found = records({"run_dir": run_dir}, "validation")
        results.append({r["set"]: r["delta"] for r in found if r["step"] == 20})
    assert results[0]["ones"] < -3 and results[0]["threes"] > 0
    assert results[1] == pytest.approx(results[0], rel=1e-4)
