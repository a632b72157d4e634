from unittest.mock import patch

import pytest
from pydantic import ValidationError

from heldout.trainer import RunError
from heldout.trainer.parallel.config import ParallelismConfig
from heldout.trainer.parallel.layout import Divisibility, choose_layout
from heldout.trainer.setup import parts
from tests.runs import tiny, train

MODEL = Divisibility(kv_heads=2, layers=3)


def test_data_parallelism_takes_the_ranks_that_remain():
    layout = choose_layout(ParallelismConfig(tp=2, pp=3, dp_replicate=2), 48, MODEL)
    assert (layout.replicas, layout.dp_shard) == (8, 4)


def test_virtual_stages_are_dealt_to_the_ranks_in_turn():
    layout = choose_layout(ParallelismConfig(pp=2, virtual_stages=3), 2, Divisibility())
    assert [list(layout.stages_on(rank)) for rank in (0, 1)] == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"tp": 4}, "tp 4 does not divide the model's 2 KV heads"),
        ({"pp": 4}, "4 pipeline stages are more than the model's 3 layers"),
        ({"pp": 2, "virtual_stages": 2}, "4 pipeline stages are more than"),
        ({"dp_replicate": 3}, "does not divide the job's 4 rank"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_those_that_would(settings, reason):
    with pytest.raises(RunError, match=reason) as raised:
        choose_layout(ParallelismConfig(**settings), 4, MODEL)
    for tp in (1, 2, 3, 4):
        for pp in (1, 2, 3, 4):
            assert (f"{{tp: {tp}, pp: {pp}}}" in str(raised.value)) == (tp <= 2 and pp <= 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"virtual_stages": 2},
        {"pp": 2, "pp_schedule": "interleaved"},
        {"pp": 2, "pp_schedule": "1f1b", "virtual_stages": 2},
    ],
)
def test_pipeline_options_that_do_not_apply_are_refused(settings):
    with pytest.raises(ValidationError, match="virtual_stages"):
        ParallelismConfig(**settings)


def test_the_refusal_comes_before_any_model_is_built(tmp_path):
    with (
        patch.object(parts, "fit_micro_batches", side_effect=AssertionError("built")),
        pytest.raises(RunError, match="--nproc-per-node"),
    ):
        train(tiny(tmp_path, parallelism={"tp": 2}))
