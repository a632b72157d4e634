"""Each kind of job down the CUDA branches, against the CPU's numbers.

The same tests run on the stand-in in CI, and on real cards from `scripts/gpu_check.sh`. On a card,
compiling takes most of the time, so the runs that compile share one small model wherever they can.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch

from heldout.trainer.commands.demo import write_demo
from heldout.trainer.engine.rehearsal import HEADROOM
from heldout.trainer.recipe.yaml_text import read_recipe
from heldout.trainer.training.step import Stepper
from tests.every_family import tiny_models
from tests.runs import changed, records, save, state, tensors, tiny, train
from tests.stand_in.gpu import stand_in_gpu
from tests.trainer.model.folders import exported, starting_from
from tests.trainer.saving.events import before_step, said
from tests.trainer.tracking.servers import free_port
from tests.trainer.training.test_spikes import skipped_steps, skipping, train_planted

pytestmark = pytest.mark.slow

MODEL = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}
COUNTS = ("kind", "step", "set", "tokens", "documents", "samples", "consumed_samples")
on_cuda = pytest.mark.gpu
on_each_layout = pytest.mark.parametrize(
    ("card", "ranks", "parallelism"),
    [
        ("stand-in", 1, {}),
        pytest.param("cuda", 1, {}, marks=on_cuda),
        *(pytest.param("cuda", 2, layout, marks=on_cuda) for layout in ({}, {"tp": 2}, {"pp": 2})),
    ],
    ids=json.dumps,
)


def launch(values, card, ranks=1, kill_before_step=0):
    """The exit status. `card` is cuda, stand-in or cpu."""
    torchrun = ["torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [
        *(sys.executable, "-m", *([*torchrun, f"--nproc-per-node={ranks}", "-m"] * (ranks > 1))),
        *("tests.on_gpu", card, str(kill_before_step)),
        *("train", save(values, f"{values['run_dir']}.yaml")),
    ]
    environment = os.environ | ({} if card == "cuda" else {"CUDA_VISIBLE_DEVICES": ""})
    return subprocess.run(command, env=environment, timeout=400).returncode


def finish(values, card, ranks=1):
    """Trains to the end: in this process on a machine with no GPU, as that is seconds quicker."""
    if torch.cuda.is_available():
        assert launch(values, card, ranks) == 0
        return
    torch.compiler.reset()
    with stand_in_gpu() if card == "stand-in" else nullcontext():
        train(values)


def assert_tracks(values, expected, tolerance):
    for ours, theirs in zip(records(values), records(expected), strict=True):
        assert [ours.get(key) for key in COUNTS] == [theirs.get(key) for key in COUNTS]
        if theirs["kind"] == "sample":
            assert ours["text"] == theirs["text"]
            continue
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=tolerance)
        assert ours.get("aux", {}) == pytest.approx(theirs.get("aux", {}), abs=tolerance)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    """A blend of real Python and prose, scored on both and on C++."""
    folder = tmp_path_factory.mktemp("cpu")
    values = changed(
        read_recipe(write_demo(folder)),
        run_dir=folder / "run",
        model={"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2},
        data={"seq_len": 64},
        training={"train_iters": 12, "global_batch_size": 8, "log_interval": 1},
        optimizer={"lr": 3e-3, "warmup_iters": 2},
        validation={"eval_interval": 6, "eval_global_batch_size": 32},
        checkpoint={"save_interval": 4},
        logging={"tensorboard": False},
    )
    finish(values, "cpu")
    assert all(record["delta"] < -0.3 for record in records(values, "validation")[-3:])
    return values


@on_each_layout
def test_a_killed_run_on_real_text_resumes_and_tracks_the_cpu(
    on_cpu, tmp_path, card, ranks, parallelism
):
    """With the card's own defaults: bf16, FlashAttention, compilation and background saves."""
    if card == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    values = changed(on_cpu, run_dir=tmp_path / "run", parallelism=parallelism)
    assert launch(values, card, ranks, kill_before_step=10) != 0
    assert state(values)["step"] in (4, 8)  # the later one may still have been on its way
    baseline = records(values)[:3]
    finish(values, card, ranks)
    assert records(values)[:3] == baseline and Path(values["run_dir"], "report.html").exists()
    assert_tracks(values, on_cpu, 0.02)


@on_each_layout
def test_an_adapter_on_a_bf16_base_and_its_export_track_the_cpu(
    on_cpu, tmp_path, card, ranks, parallelism
):
    if card == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    expected = changed(
        on_cpu,
        run_dir=tmp_path / "cpu",
        model={"lora": {"rank": 4}, "add_tokens": "e"},
        training={"train_iters": 6},
        checkpoint={"finetune_from": on_cpu["run_dir"]},
    )
    values = changed(expected, run_dir=tmp_path / "run", parallelism=parallelism)
    finish(expected, "cpu")
    finish(values, card, ranks)
    assert_tracks(values, expected, 0.02)

    text = torch.tensor([list(b"def main():\n    return the answer")])
    base, theirs, ours = (
        exported(Path(run["run_dir"]), tmp_path / str(index), dtype="float32")(text).logits
        for index, run in enumerate((on_cpu, expected, values))
    )
    assert (ours - theirs).norm() < 0.25 * (theirs - base).norm()  # of what the adapter learnt


@pytest.fixture(scope="module")
def with_muon(on_cpu, tmp_path_factory):
    values = changed(
        on_cpu,
        run_dir=tmp_path_factory.mktemp("muon"),
        training={"z_loss": 0.01},
        optimizer={"name": "muon"},
    )
    finish(values, "cpu")
    assert all(record["aux"]["z_loss"] > 0.1 for record in records(values, "train"))
    return values


@pytest.mark.parametrize(
    ("card", "ranks"),
    [("stand-in", 1), *(pytest.param("cuda", ranks, marks=on_cuda) for ranks in (1, 2))],
)
def test_muon_and_z_loss_in_bf16_track_the_cpu(with_muon, tmp_path, card, ranks):
    """On two ranks, each matrix is gathered on one of them and sent back."""
    if card == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    finish(values := changed(with_muon, run_dir=tmp_path / "run"), card, ranks)
    assert_tracks(values, with_muon, 0.02)


@pytest.mark.parametrize(
    ("family", "card", "ranks", "parallelism"),
    [
        *((family, "stand-in", 1, {}) for family in ("gpt_oss", "qwen3_5_text")),
        *(pytest.param(f, "cuda", 1, {}, marks=on_cuda) for f in ("gemma2", "qwen3_5_text")),
        pytest.param("gpt_oss", "cuda", 1, {}, marks=on_cuda),
        pytest.param("gpt_oss", "cuda", 2, {"cp": 2, "ep": 2}, marks=on_cuda),
    ],
    ids=json.dumps,
)
def test_a_transformers_model_tracks_the_cpu(tmp_path, family, card, ranks, parallelism):
    if card == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    tiny_models.write_tiny_model(family, tmp_path / "model")
    expected = starting_from(tmp_path / "model", data={"seq_len": 64}, optimizer={"lr": 1e-3})
    values = changed(expected, run_dir=tmp_path / "card", parallelism=parallelism)
    finish(expected, "cpu")
    finish(values, card, ranks)
    assert_tracks(values, expected, 0.02)


@on_cuda
def test_fp32_equals_the_cpu(on_cpu, tmp_path):
    training = {"precision": "fp32", "compile": False}
    train(values := changed(on_cpu, run_dir=tmp_path / "run", training=training))
    assert_tracks(values, on_cpu, 1e-5)


@pytest.mark.parametrize("card", ["stand-in", pytest.param("cuda", marks=on_cuda)])
@pytest.mark.parametrize(
    ("family", "model"),
    [("llama", {}), ("llama", {"lora": {"rank": 4}}), ("gemma2", {}), ("qwen3_moe", {})],
    ids=["native", "lora", "transformers", "experts"],
)
def test_muon_z_loss_and_generation_in_fp32_equal_the_cpu(tmp_path, card, family, model):
    """Nothing is compiled, so these are quick. bf16 could choose another of two close tokens."""
    tiny_models.write_tiny_model(family, tmp_path / "model")
    expected = starting_from(
        tmp_path / "model",
        model,
        data={"seq_len": 64},
        training={"precision": "fp32", "compile": False, "z_loss": 0.01, "train_iters": 2},
        optimizer={"name": "muon", "lr": 3e-3},
        validation={"samples": {"prompts": ["abc", "a bad cede"], "max_new_tokens": 8}},
    )
    finish(expected, "cpu")
    with stand_in_gpu() if card == "stand-in" else nullcontext():
        train(values := changed(expected, run_dir=tmp_path / "card"))
    answers = [record["text"] for record in records(values, "sample")]
    assert len(answers) == 4 and any(answers)
    assert_tracks(values, expected, 1e-4)


@contextmanager
def memory_of(card):
    """Yields the card's capacity, and a function that makes its allocator fail past some bytes."""
    if card == "stand-in":
        with stand_in_gpu(memory=2**27) as gpu:
            yield gpu.memory, lambda size: setattr(gpu.allocations, "capacity", size)
        return
    capacity = torch.cuda.get_device_properties(0).total_memory

    def limit(size):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(size / capacity)

    try:
        yield capacity, limit
    finally:
        limit(capacity)


@pytest.mark.parametrize(
    ("card", "mlp", "seq_len"),
    [("stand-in", 256, 64), pytest.param("cuda", 8192, 1024, marks=on_cuda)],
)
def test_the_allocator_running_out_is_backed_off_from(tmp_path, capsys, card, mlp, seq_len):
    roomy = tiny(
        tmp_path,
        model={"hidden_size": 32, "intermediate_size": mlp, "initializer_range": 0.02},
        data={"seq_len": seq_len},
        training={"global_batch_size": 24, "compile": False, "backoff_factor": 0.7},
        optimizer={"lr": 1e-3},
    )
    short = changed(roomy, run_dir=tmp_path / "short")
    with memory_of(card) as (capacity, limit):
        train(roomy)
        needed = records(roomy, "train")[-1]["peak_memory_gb"] * 1e9
        limit(HEADROOM * capacity + 0.7 * needed)  # for the search to find
        with before_step(3, lambda _: limit(0.3 * needed)):  # and what it could not
            train(short)
    first, second, third, fourth = (r["micro_batch_size"] for r in records(short, "train"))
    assert 24 > first == second > third == fourth
    assert f"out of memory at a micro-batch of {second}; trying again" in said(capsys)
    assert_tracks(short, roomy, 0.02)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("card", ["stand-in", pytest.param("cuda", marks=on_cuda)])
def test_a_skipped_update_changes_no_weight_or_moment(tmp_path, card, optimizer):
    training = {"train_iters": 14, "compile": False}
    values = skipping(tmp_path, model=MODEL, training=training, checkpoint={"keep_every": 2})
    values = changed(values, optimizer={"name": optimizer})
    with stand_in_gpu() if card == "stand-in" else nullcontext():
        train_planted(values, garbage=[11], nan=[12])
    assert skipped_steps(values) == [11, 12]
    torch.testing.assert_close(tensors(values, "", 12), tensors(values, "", 10), rtol=0, atol=0)


@on_cuda
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"training": {"skip_spikes": True}},
        {"training": {"z_loss": 0.01}, "optimizer": {"name": "muon"}},
        {"model": {"lora": {"rank": 4}}},
    ],
    ids=json.dumps,
)
def test_host_waits_for_the_device_only_at_log_points(tmp_path, monkeypatch, changes):
    step = Stepper.step

    def strict(stepper, state):
        torch.cuda.set_sync_debug_mode("error" if state.step in (1, 2) else "default")
        try:
            return step(stepper, state)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "step", strict)
    values = tiny(tmp_path, counts=(), model=MODEL, training={"log_interval": 4, "compile": False})
    train(values := changed(values, **changes))
    assert [record["step"] for record in records(values)] == [4]
