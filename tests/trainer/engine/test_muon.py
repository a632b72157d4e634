"""Muon in one process: against torch's and a float64 reference, and when it must do nothing."""

import logging
import math
import re
from datetime import timedelta

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch import nn

from heldout.trainer import Recipe, RunError, Trainer, devices
from heldout.trainer.commands.check_memory import RECENT_GPU, Estimator
from heldout.trainer.parallel.mesh import Mesh
from heldout.trainer.parallel.world import World
from heldout.trainer.recipe.yaml_text import read_recipe
from heldout.trainer.setup import guards
from heldout.trainer.setup.engines import start_engine
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from tests.runs import assert_same_run, changed, tensors, tiny, train
from tests.stand_in.gpu import stand_in_gpu
from tests.trainer.devices.test_cuda_wiring import Strict

LR, DECAY = 0.02, 0.1


class Mixed(nn.Module):
    """Has a tall, a wide and a square matrix, a stack of them, and parameters for AdamW."""

    num_experts = 3

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(258, 8)
        self.up, self.down, self.square = nn.Linear(8, 20), nn.Linear(20, 8), nn.Linear(8, 8)
        self.stack = nn.Parameter(torch.randn(3, 12, 8))
        self.out = nn.Linear(8, 258)

    def forward(self, x):
        return self.out(self.table(x))


MATRICES = "up.weight", "down.weight", "square.weight"


def muon(folder, **changes):
    return changed(tiny(folder, optimizer={"name": "muon"}), **changes)


def engine_for(values, model=None, device="cpu"):
    world = World(devices.of(torch.device(device)), timedelta(minutes=1))
    job = plan_job(Recipe.model_validate(values), 1, UserParts(model), training=True)
    return start_engine(job, Mesh(world, job.layout), model)


def mixed(folder, precision, **optimizer):
    torch.manual_seed(0)
    values = muon(folder, model=..., training={"precision": precision}, optimizer=optimizer)
    engine = engine_for(values, Mixed())
    return engine.optimizer, engine.model.parameters


def random_gradients(parameters):
    return {name: torch.randn_like(parameter) for name, parameter in parameters.items()}


def step(optimizer, parameters, gradients, earlier=0, targets=1.0, norm=0.0, skip=False):
    for name, gradient in gradients.items():
        parameters[name].grad = gradient.clone()
    targets, norm = torch.tensor([targets, norm], dtype=torch.float64)
    optimizer.step(LR, targets, norm, torch.tensor(skip), torch.tensor(earlier))


def copies(named):
    return {name: tensor.detach().clone() for name, tensor in named.items()}


def by_singular_values(matrix):
    """Newton-Schulz keeps the singular vectors, and applies a polynomial to the singular values."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values /= math.hypot(*values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def test_float64_updates_are_those_worked_out_from_singular_values(tmp_path):
    optimizer, parameters = mixed(tmp_path, "float64", momentum=0.8, grad_clip=2)
    weights = {name: parameters[name].detach().numpy().copy() for name in (*MATRICES, "stack")}
    momenta = dict.fromkeys(weights, 0)
    others = {n: p.requires_grad_() for n, p in copies(parameters).items() if n not in weights}
    groups = [{"params": [p], "weight_decay": DECAY * (p.ndim > 1)} for p in others.values()]
    adamw = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95))

    for earlier, (targets, norm) in enumerate([(7, 1), (3, 10), (50, 0.5)]):
        gradients = random_gradients(parameters)
        step(optimizer, parameters, gradients, earlier, targets, norm)
        clipped = {n: g / targets * min(1, 2 / (norm + 1e-6)) for n, g in gradients.items()}
        for name, weight in weights.items():
            momenta[name] = 0.8 * momenta[name] + clipped[name].numpy()
            ahead = (clipped[name].numpy() + 0.8 * momenta[name]).reshape(-1, *weight.shape[-2:])
            update = np.stack([by_singular_values(one) for one in ahead]).reshape(weight.shape)
            weight -= LR * (DECAY * weight + 0.2 * max(weight.shape[-2:]) ** 0.5 * update)
        for name, parameter in others.items():
            parameter.grad = clipped[name]
        adamw.step()

    expected = others | {name: torch.from_numpy(weight) for name, weight in weights.items()}
    torch.testing.assert_close(copies(parameters), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_updates_are_those_of_torchs_muon(tmp_path, precision):
    optimizer, parameters = mixed(tmp_path, precision)
    start, theirs = copies(parameters), {name: copies(parameters)[name] for name in MATRICES}
    peer = torch.optim.Muon(theirs.values(), LR, DECAY, adjust_lr_fn="match_rms_adamw")
    for earlier in range(4):
        step(optimizer, parameters, gradients := random_gradients(parameters), earlier)
        for name, weight in theirs.items():
            weight.grad = gradients[name]
        peer.step()
    for name, weight in theirs.items():
        momentum = optimizer.moments[f"momentum_buffer.{name}"]
        assert torch.equal(momentum, peer.state[weight]["momentum_buffer"])
        # torch always iterates in bf16, whose every product is rounded by up to 0.4%.
        assert (parameters[name] - weight).norm() < 0.03 * (weight - start[name]).norm()


@pytest.mark.parametrize("precision", ["bf16", "float64"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1.0])
def test_a_skipped_update_changes_no_weight_or_moment(tmp_path, precision, value):
    optimizer, parameters = mixed(tmp_path, precision)
    step(optimizer, parameters, random_gradients(parameters))
    before = copies(parameters | optimizer.moments)
    spoiled = {name: torch.full_like(parameter, value) for name, parameter in parameters.items()}
    step(optimizer, parameters, spoiled, 1, norm=value, skip=True)
    torch.testing.assert_close(copies(parameters | optimizer.moments), before, rtol=0, atol=0)


def test_a_zero_gradient_only_decays_and_a_missing_one_changes_nothing(tmp_path):
    optimizer, parameters = mixed(tmp_path, "float64")
    before = copies(parameters)
    step(optimizer, parameters, {"up.weight": torch.zeros_like(before["up.weight"])})
    before["up.weight"] *= 1 - LR * DECAY
    torch.testing.assert_close(copies(parameters), before, rtol=0, atol=0)


def test_an_update_does_not_wait_for_a_gpu(tmp_path):
    values = muon(tmp_path, training={"compile": False, "skip_spikes": True})
    with stand_in_gpu("meta") as gpu:  # on which reading any value raises
        engine = engine_for(values, device="meta")
        for parameter in engine.model.parameters.values():
            parameter.grad = torch.ones_like(parameter)
        with Strict() as strict:
            engine.update([], 1, LR)
        assert {"baddbmm", "_fused_adamw_"} <= strict.ran and gpu.waits == 0


def test_the_memory_estimate_counts_the_state_that_is_held(tmp_path):
    values = muon(tmp_path)
    job = plan_job(Recipe.model_validate(values), 1, UserParts(), training=True)
    estimator = Estimator(job, job.model_spec.build())
    (peak,) = estimator.at(job.layout, job.execution(RECENT_GPU), job.train_plan).peaks
    assert peak.state == pytest.approx(sum(t.nbytes for t in engine_for(values).tensors().values()))


def test_momentum_is_refused_for_adamw(tmp_path):
    with pytest.raises(ValidationError, match="momentum is for name: muon"):
        Recipe.model_validate(tiny(tmp_path, optimizer={"momentum": 0.9}))


def test_muon_with_no_hidden_matrix_to_train_is_refused(tmp_path):
    with pytest.raises(RunError, match="none of those is trained"):
        Trainer(Recipe.model_validate(muon(tmp_path, model={"freeze": "*_proj"}))).train()


@pytest.mark.slow
@pytest.mark.parametrize(("began", "wanted"), [("adamw", "muon"), ("muon", "adamw")])
def test_another_optimizer_cannot_resume_or_branch_but_can_fine_tune(tmp_path, began, wanted):
    values = tiny(tmp_path, optimizer={"name": began}, training={"train_iters": 1})
    train(values)
    before, other = tensors(values, ""), changed(values, optimizer={"name": wanted})
    stored = str(tmp_path / "run/checkpoints/step-00000001")
    longer = changed(other, training={"train_iters": 2})
    branch = changed(longer, run_dir=tmp_path / "branch", checkpoint={"branch_from": stored})
    for refused in (longer, branch):
        with pytest.raises(RunError, match=f"holds {began}'s state.*optimizer.name: {began}"):
            train(refused)
    torch.testing.assert_close(tensors(values, ""), before, rtol=0, atol=0)

    train(tuned := changed(other, run_dir=tmp_path / "tuned", checkpoint={"finetune_from": stored}))
    assert bool(tensors(tuned, "optimizer.momentum_buffer.")) == (wanted == "muon")


@pytest.mark.slow
def test_a_checkpoint_from_before_the_name_is_adamws(tmp_path, monkeypatch, caplog):
    def as_released(path):
        stored = read_recipe(path)
        del stored["optimizer"]["name"], stored["optimizer"]["momentum"]
        return stored

    values = tiny(tmp_path, training={"train_iters": 2, "exit_interval": 1})
    train(values)
    monkeypatch.setattr(guards, "read_recipe", as_released)
    with pytest.raises(RunError, match="holds adamw's state"):
        train(changed(values, optimizer={"name": "muon"}))
    monkeypatch.setattr(guards, "log", logging.getLogger("seen_by_caplog"))
    with caplog.at_level(logging.INFO):
        train(changed(values, optimizer={"lr": 0.5}))
    assert re.findall(r"Changed since the checkpoint: (\S+),", caplog.text) == ["optimizer.lr"]


@pytest.mark.slow
def test_a_resume_is_bit_identical(tmp_path):
    train(whole := muon(tmp_path, training={"precision": "bf16"}))
    halves = changed(whole, run_dir=tmp_path / "halves", training={"exit_interval": 2})
    train(halves)
    train(halves)
    assert_same_run(halves, whole)
