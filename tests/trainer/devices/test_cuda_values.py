"""Whole runs down the CUDA branches, on the stand-in, against the CPU's masked path."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from heldout.trainer import RunError
from tests.ranks import run_ranks, try_ranks
from tests.runs import assert_same_run, changed, records, tiny, train
from tests.stand_in.gpu import stand_in_gpu
from tests.trainer.saving.events import said

pytestmark = pytest.mark.slow

MODEL = {"hidden_size": 32, "model_type": "mistral", "sliding_window": 9}
T4 = {"name": "Tesla T4", "capability": (7, 5)}


def small(folder, **changes):
    sizes = {"train_iters": 3, "micro_batch_size": 2}
    values = tiny(folder, model=MODEL, training=sizes, validation={"eval_micro_batch_size": 2})
    return changed(values, **changes)


def train_on_stand_in(values, options):
    torch.compiler.reset()
    counters.clear()
    with stand_in_gpu(**options) as gpu:
        train(values)
    return gpu.launches, counters["stats"]["unique_graphs"], dict(counters["graph_break"])


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    values = small(tmp_path_factory.mktemp("masked"), training={"precision": "float64"})
    train(values)
    return values


@pytest.mark.parametrize(
    ("ranks", "parallelism", "recompute"),
    [(1, {}, "none"), (2, {}, "full"), (4, {"tp": 2, "pp": 2}, "selective")],
    ids=["alone", "fsdp", "tp-pp"],
)
def test_the_compiled_varlen_path_equals_the_masked_one(
    masked, tmp_path, ranks, parallelism, recompute
):
    training = {"activation_checkpointing": recompute}
    values = changed(masked, run_dir=tmp_path, training=training, parallelism=parallelism)
    outcomes = run_ranks(ranks, train_on_stand_in, values, {"exact_flash": True}, deadline=400)
    assert_same_run(values, masked, 1e-10)
    for launches, graphs, breaks in outcomes:
        documents, longest = map(set, zip(*launches, strict=True))
        assert len(documents) > 1 and len(longest) > 1 and min(longest) < 16
        # However those vary: a block for training, one for scoring, and the loss's two kernels.
        assert 2 <= graphs <= 4 and not breaks


def test_inductor_compiles_the_varlen_path(masked, tmp_path):
    values = changed(masked, run_dir=tmp_path, training={"precision": "auto"})
    ((launches, graphs, breaks),) = run_ranks(
        1, train_on_stand_in, values, {"backend": "inductor"}, deadline=400
    )
    assert launches and graphs == 5 and not breaks
    assert [r["loss"] for r in records(values)] == pytest.approx(
        [r["loss"] for r in records(masked)], abs=0.03
    )


def test_a_card_without_bf16_runs_in_fp32_with_a_mask_and_says_so(masked, tmp_path, capsys):
    values = changed(masked, run_dir=tmp_path, training={"precision": "auto", "compile": False})
    launches, _, _ = train_on_stand_in(values, T4)
    assert "Tesla T4 has compute capability 7.5" in (text := said(capsys)) and "in fp32" in text
    assert not launches
    assert [r["loss"] for r in records(values)] == pytest.approx(
        [r["loss"] for r in records(masked)], abs=1e-5
    )


def test_bf16_that_is_asked_for_on_such_a_card_runs_with_a_mask(tmp_path, capsys):
    values = small(tmp_path, training={"precision": "bf16", "compile": False, "train_iters": 1})
    assert not train_on_stand_in(values, T4)[0]
    assert "bf16 is emulated" in said(capsys)


def test_a_card_that_triton_does_not_support_compiles_nothing(tmp_path, capsys):
    values = small(tmp_path, training={"train_iters": 1})
    assert train_on_stand_in(values, {"name": "Tesla P100", "capability": (6, 0)})[1] == 0
    assert "nothing is compiled" in said(capsys)


def _train_with_one_t4(values):
    train_on_stand_in(values, T4 if dist.get_rank() else {})


def test_cards_on_which_auto_means_different_things_are_refused_by_key(tmp_path):
    outcomes = try_ranks(2, _train_with_one_t4, small(tmp_path), deadline=60)
    for outcome in outcomes:
        assert isinstance(outcome.error, RunError)
        assert "training.precision (torch.float32)" in str(outcome.error)
