"""The CUDA path against the CPU's numbers. `scripts/gpu_check.sh` runs these."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.runs import changed, records, save, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MODEL = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}


def launch(values, ranks=1, *, gpu=True):
    recipe = save(values, f"{values['run_dir']}.yaml")
    torchrun = [
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        "-m",
    ]
    command = [sys.executable, "-m", *(torchrun if ranks > 1 else []), "heldout.trainer"]
    environment = os.environ | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    subprocess.run([*command, "train", recipe], env=environment, check=True, timeout=300)
    return [record["loss"] for record in records(values)]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    values = tiny(tmp_path_factory.mktemp("cpu"), model=MODEL, optimizer={"lr": 1e-3})
    return values, launch(values, gpu=False)


def test_fp32_equals_the_cpu(on_cpu, tmp_path):
    training = {"precision": "fp32", "compile": False}
    values = changed(on_cpu[0], run_dir=tmp_path / "run", training=training)
    assert launch(values) == pytest.approx(on_cpu[1], abs=1e-5)


@pytest.mark.parametrize(
    ("ranks", "parallelism"), [(1, {}), (2, {}), (2, {"tp": 2}), (2, {"pp": 2})], ids=json.dumps
)
def test_fast_path_tracks_the_cpu_across_a_resume(on_cpu, tmp_path, ranks, parallelism):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    values = changed(
        on_cpu[0], run_dir=tmp_path / "run", training={"exit_interval": 2}, parallelism=parallelism
    )
    launch(values, ranks)
    assert launch(values, ranks) == pytest.approx(on_cpu[1], abs=0.02)


def test_host_waits_for_the_device_only_at_log_points(tmp_path, monkeypatch):
    from heldout.trainer.training.step import Stepper
    from tests.runs import train

    step = Stepper.step

    def strict(stepper, state):
        torch.cuda.set_sync_debug_mode("error" if state.step in (1, 2) else "default")
        try:
            return step(stepper, state)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "step", strict)
    values = tiny(tmp_path, counts=(), model=MODEL, training={"log_interval": 4, "compile": False})
    train(values)
    assert [record["step"] for record in records(values)] == [4]
