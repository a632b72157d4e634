"""A step that turns out to be the last after some sets were scored at it."""

from unittest.mock import patch

import pytest

from tests.runs import changed, curves, records, state
from tests.trainer.test_own_loaders import recipe, rows, trainer

pytestmark = pytest.mark.slow

SETS = {"often": [rows(4)], "seldom": [rows(4)[:2]]}  # what is trained on, so both improve


def watching(folder, keep_best="both", **options):
    validation = {
        "loader_options": {"seldom": {"eval_interval": 100, **options}},
        "groups": {"both": {"sets": ["often", "seldom"]}, "one": {"sets": ["often"]}},
        "early_stopping": {"set": "one", "patience": 9, "min_delta": 100},
    }
    return recipe(
        folder, optimizer={"lr": 0.1}, validation=validation, checkpoint={"keep_best": keep_best}
    )


def run(values):
    trainer(values, SETS, [rows(4)] * 3).train()


def outcome(values):
    results = [r for r in curves(values) if r["kind"] != "train"]
    decided = {key: state(values)[key] for key in ("best", "plateau", "regressions")}
    return sorted(results, key=lambda r: (r["step"], r["set"])), decided


@pytest.mark.parametrize(("keep_best", "options"), [("both", {}), ("often", {"max_regression": 1})])
@pytest.mark.parametrize("way", ["one pass", "paused at the end", "train_iters cut", "crashed"])
def test_it_counts_as_a_last_step_that_was_known_in_advance(tmp_path, way, keep_best, options):
    known = watching(tmp_path / "known", keep_best, **options)
    run(known)
    values = changed(known, run_dir=tmp_path / "run", training={"train_iters": ...})
    if way == "train_iters cut":
        run(changed(values, training={"train_iters": 9, "exit_interval": 3}))
        values["training"]["train_iters"] = 3
    elif way != "one pass":
        run(changed(values, training={"exit_interval": 3}))
    if way == "crashed":  # after the round's second part was logged, and before it was saved
        with (
            patch("heldout.trainer.saving.saver.Saver.save", side_effect=ZeroDivisionError),
            pytest.raises(ZeroDivisionError),
        ):
            run(values)
        assert records(values)[-1]["set"] == "both"
    run(values)
    assert state(values)["best"]["step"] == 3
    assert outcome(values) == outcome(known)
    run(values)  # a finished run adds nothing
    assert outcome(values) == outcome(known)
