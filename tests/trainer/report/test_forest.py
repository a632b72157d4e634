import numpy as np

from heldout.trainer.report.changes import overview
from heldout.trainer.report.runs import load_runs
from tests.trainer.report.synthetic import drifting, write_run


def test_the_one_set_with_a_verdict_is_shown_among_larger_changes_that_have_none(tmp_path):
    def noisy(change):
        return {0: np.full(3, 3.0), 100: 3 + change + np.array([-1.0, 0, 1])}

    sets = {f"noisy{i}": noisy((i - 9.5) / 2.5) for i in range(20)} | {"steady": drifting(-0.15)}
    forest = overview(load_runs([write_run(tmp_path / "run", sets)]))
    assert forest.verdicts("run") == {"unclear": 20, "better": 1}
    assert len(forest.featured) == 13 and ("validation", "steady") in forest.featured
