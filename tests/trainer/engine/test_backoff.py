"""Whole runs whose micro-batch changes, against runs whose micro-batch does not."""

import math
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from heldout.trainer import Recipe, RunError, Trainer
from heldout.trainer.engine.engine import Engine
from heldout.trainer.engine.rehearsal import HEADROOM
from heldout.trainer.setup import parts
from tests.memory import data_bytes, limit_to
from tests.ranks import run_ranks, try_ranks
from tests.runs import SIZES, assert_same_run, changed, records, tiny, train
from tests.trainer.engine.scarce import Limit

pytestmark = pytest.mark.slow

EXACT = {"precision": "float64", "global_batch_size": 16}
LAYOUTS = {"fsdp": {}, "tp": {"tp": 2}, "pp": {"pp": 2}}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    values = tiny(tmp_path_factory.mktemp("roomy"), training=EXACT)
    train(values)
    return values


def train_within(limit, values):
    with limit.applied() as failed:
        train(values)
    return failed


def sizes(values):
    return [record["micro_batch_size"] for record in records(values, "train")]


@pytest.mark.parametrize(("ranks", "fraction"), [(4, 0.25), (2, 0.5), (2, 1), (2, 2), (2, 1.5)])
def test_the_per_device_batch_changes_no_result(tmp_path, roomy, ranks, fraction):
    values = changed(
        roomy,
        run_dir=tmp_path,
        training={"per_device_batch_size": fraction},
        validation={"eval_per_device_batch_size": fraction},
    )
    train(values, ranks)
    assert set(sizes(values)) == {math.ceil(fraction)}
    assert_same_run(values, roomy, 1e-10)


def test_a_fraction_alone_trains_on_a_sample_for_each_rank_and_warns(tmp_path):
    fraction = {"global_batch_size": ..., "per_device_batch_size": 0.5, "train_iters": 2}
    values = tiny(tmp_path, training=fraction)
    warnings = run_ranks(2, _warnings_of_planning, values)[0]
    found = [(r["consumed_samples"], r["tokens"]) for r in records(values, "train")]
    assert found == [(2, 32), (4, 32)]
    assert "1 of 2 replicas are idle" in warnings


def _warnings_of_planning(values):
    with patch("heldout.trainer.setup.planning.log.warning") as warning:
        train(values)
    return "\n".join(call.args[0] % call.args[1:] for call in warning.call_args_list)


def test_the_search_changes_no_result_and_a_resume_does_not_repeat_it(tmp_path, roomy):
    values = changed(roomy, run_dir=tmp_path, training={"exit_interval": 2})
    assert train_within(Limit(training=6), values) == [16, 14, 12, 10, 9, 8, 7]
    with patch.object(Engine, "rehearse", side_effect=AssertionError("searched again")):
        assert train_within(Limit(training=6), values) == []
    assert sizes(values) == [6] * 4
    assert_same_run(values, roomy, 1e-10)


def test_a_change_that_affects_memory_searches_again(tmp_path):
    values = tiny(tmp_path, training={"exit_interval": 2})
    train_within(Limit(training=2), values)
    train(changed(values, training={"activation_checkpointing": "full"}))
    assert sizes(values) == [2, 2, 8, 8]


def test_the_search_runs_with_the_optimizer_state_in_memory(tmp_path):
    held, rehearse = [], Engine.rehearse

    def watched(engine, *args):
        held.append(sum(moment.numel() for moment in engine.optimizer.moments.values()))
        assert held[-1] == 2 * engine.model.size
        rehearse(engine, *args)

    with patch.object(Engine, "rehearse", watched):
        train(tiny(tmp_path, training={"train_iters": 1}))
    assert len(held) == 2  # training's search and validation's


@pytest.mark.parametrize("from_step", [0, 2])
def test_running_out_in_validation_leaves_training_as_it_was(tmp_path, roomy, from_step):
    values = changed(roomy, run_dir=tmp_path)
    assert train_within(Limit(validation=3, from_step=from_step), values)
    assert sizes(values) == [16] * 4
    assert_same_run(values, roomy, 1e-10)


def test_one_process_retries_the_step_in_place_and_remembers_the_size(tmp_path, roomy):
    values, limit = changed(roomy, run_dir=tmp_path), Limit(training=5, from_step=2)
    assert train_within(limit, changed(values, training={"exit_interval": 3})) == [16, 8, 6]
    assert train_within(limit, values) == []
    assert sizes(values) == [16, 4, 4, 4]
    assert_same_run(values, roomy, 1e-10)


@pytest.mark.parametrize(("layout", "most"), [("fsdp", 3), ("tp", 3), ("pp", 1)])
def test_all_ranks_take_the_size_of_the_one_with_least_memory(tmp_path, roomy, layout, most):
    values = changed(roomy, run_dir=tmp_path, parallelism=LAYOUTS[layout])
    failed = run_ranks(2, train_within, Limit(most, most, rank=1), values)
    assert not failed[0] and failed[1]
    assert sizes(values) == [most] * 4
    assert_same_run(values, roomy, 1e-10)


@pytest.mark.parametrize(
    ("layout", "failures"),
    [("fsdp", 3), pytest.param("tp", 3, marks=pytest.mark.exhaustive), ("pp", 1)],
)
def test_a_rank_that_runs_out_in_mid_run_ends_the_job_which_comes_back_smaller(
    tmp_path, roomy, layout, failures
):
    values = changed(
        roomy, run_dir=tmp_path, parallelism=LAYOUTS[layout], checkpoint={"save_interval": 2}
    )
    limit = Limit(training=1, rank=1, from_step=3)
    for _ in range(failures):
        peer, short = try_ranks(2, train_within, limit, values, deadline=60)
        assert peer.exit_code and re.search("rank 1 ran out of .* started again", str(short.error))
    run_ranks(2, train_within, limit, values)
    assert sizes(values)[2:] == [1, 1]
    assert_same_run(values, roomy, 1e-10)


def test_a_rank_that_runs_out_in_a_later_round_comes_back_smaller_too(tmp_path, roomy):
    values = changed(roomy, run_dir=tmp_path, checkpoint={"save_interval": 1})
    limit = Limit(validation=3, rank=1, from_step=2)
    for _ in range(2):  # from 8 to 4, and from 4 to 2
        peer, short = try_ranks(2, train_within, limit, values, deadline=60)
        assert peer.exit_code and re.search("rank 1 ran out of .* started again", str(short.error))
    run_ranks(2, train_within, limit, values)
    assert sizes(values) == [8] * 4
    assert_same_run(values, roomy, 1e-10)


def test_when_nothing_fits_on_one_rank_all_ranks_say_so(tmp_path):
    outcomes = try_ranks(2, train_within, Limit(training=0, rank=1), tiny(tmp_path), deadline=60)
    (message,) = {str(outcome.error) for outcome in outcomes}
    assert message.startswith("rank 1: out of memory at a micro-batch of 1. Try")


@pytest.mark.parametrize("key", ["micro_batch_size", "per_device_batch_size"])
def test_a_fixed_size_is_never_changed(tmp_path, key):
    with pytest.raises(RunError, match=r"of 4; set training\.micro_batch_size: auto, in place"):
        train_within(Limit(training=3), tiny(tmp_path, training={key: 4}))


def test_a_policy_can_come_from_the_working_directory_or_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "restored-afterwards")
    Path("my_policy.py").write_text("def quarter(size, error):\n    return size // 4\n")
    values = tiny(tmp_path, training={"train_iters": 1})
    named = changed(values, run_dir="named", training={"backoff_policy": "my_policy:quarter"})
    with Limit(training=7).applied():
        train(named)
        Trainer(Recipe.model_validate(values), backoff_policy=lambda size, error: 1).train()
    assert (sizes(named), sizes(values)) == ([2], [1])


def test_a_damaged_record_of_the_size_is_searched_for_again(tmp_path):
    values = tiny(tmp_path, training={"exit_interval": 2})
    train(values)
    for path in Path(values["run_dir"], "memory").iterdir():
        path.write_text("{")
    train_within(Limit(training=4), values)
    assert sizes(values) == [8, 8, 4, 4]


def _train_free_then_limited(free, limited, spare_bytes):
    train(free)  # also loads whatever is loaded on first use
    fit = parts.fit_micro_batches

    def fit_under_limit(*args):
        limit_to(int((data_bytes() + spare_bytes) / (1 - HEADROOM)))
        return fit(*args)

    with patch.object(parts, "fit_micro_batches", fit_under_limit):
        train(limited)


@pytest.mark.skipif(
    torch.cuda.is_available() or not Path("/proc/self/status").exists(),
    reason="limits the host's memory, as Linux counts it",
)
@pytest.mark.parametrize(
    ("layout", "total"),
    [("fsdp", 16), pytest.param("tp", 16, marks=pytest.mark.exhaustive), ("pp", 64)],
)
def test_a_real_allocation_failure_is_backed_off_from(tmp_path, layout, total):
    limited = tiny(
        tmp_path,
        model={**SIZES, "intermediate_size": 4096},  # some 32 MB of activations a row
        data={"seq_len": 256},
        training={"train_iters": 1, "global_batch_size": total, "backoff_factor": 0.6},
        optimizer={"lr": 1e-4},
        validation=...,
        parallelism=LAYOUTS[layout],
    )
    free = changed(limited, run_dir=tmp_path / "free", training={"micro_batch_size": 1})
    run_ranks(2, _train_free_then_limited, free, limited, 120 * 2**20)
    assert sizes(limited)[0] < (16 if layout == "tp" else 8)
    assert_same_run(limited, free, 1e-5)
