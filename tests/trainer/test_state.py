import pytest

from heldout.trainer import RunError, TrainState
from heldout.trainer.engine.tally import Tally


def test_a_state_without_per_set_counters_loads_as_zeros():
    state = TrainState.from_json({"step": 7, "consumed_valid_samples": 40})
    state.match_sets({"a": "1", "b": "2"}, warn=True)
    assert (state.step, state.consumed_valid_samples_per_set) == (7, {"a": 0, "b": 0})


def test_the_saved_total_is_the_sum_of_the_sets_counters():
    state = TrainState(consumed_valid_samples_per_set={"a": 3, "b": 4})
    assert state.model_dump()["consumed_valid_samples"] == 7
    assert TrainState.from_json(state.model_dump()) == state


def test_a_newer_format_is_refused():
    with pytest.raises(RunError, match="upgrade heldout"):
        TrainState.from_json({"format_version": 2})


@pytest.mark.parametrize("values", [[], {"step": -1}, {"format_version": 2}])
def test_a_state_that_is_refused_names_its_checkpoint(tmp_path, values):
    with pytest.raises(RunError, match=f"the checkpoint {tmp_path} "):
        TrainState.from_json(values, tmp_path)


@pytest.mark.parametrize(
    ("kind", "step", "name", "covered"),
    [
        ("validation", 4, "b", True),
        ("train", 5, None, True),
        ("validation", 5, "a", True),
        ("validation", 5, "b", False),
        ("group", 5, "a", False),
        ("test", 5, "test", False),
        ("train", 6, None, False),
    ],
)
def test_a_state_saved_in_mid_round_covers_only_what_was_finished(kind, step, name, covered):
    state = TrainState(step=5, evaluated=["a"])
    assert state.covers({"kind": kind, "step": step, "set": name}) is covered


def test_tallies_merge_any_names_and_divide_once():
    first, second = Tally(), Tally()
    first.add("loss", 2.0, 2)
    second.add("loss", 18.0, 6)
    second.add("only here", 1.0, 2)
    second.add("empty", 0.0, 0)
    merged = Tally.merged([first, second])
    assert merged.means() == {"loss": 2.5, "only here": 0.5}
    assert merged.overall() == (21.0, 10)
