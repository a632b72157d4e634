"""The z-loss is trained on and logged apart, and logits are computed only at targets."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from heldout.trainer.devices import cpu
from heldout.trainer.engine.loss import Kernels, cross_entropy, tokens_to_score
from heldout.trainer.model.interface import DeferredLogits
from tests.runs import assert_same_run, changed, evaluate, records, tiny, train

ROWS, WIDTH, HIDDEN, VOCABULARY = 3, 40, 4, 37


def problem(targets_kept):
    generator = torch.Generator().manual_seed(0)
    shapes = (ROWS, WIDTH, HIDDEN), (VOCABULARY, HIDDEN), (VOCABULARY,)
    tensors = [torch.randn(s, generator=generator, dtype=torch.float64) for s in shapes]
    targets = torch.randint(VOCABULARY, (ROWS * WIDTH,), generator=generator)
    targets[torch.randperm(ROWS * WIDTH, generator=generator)[targets_kept:]] = -100
    return [tensor.requires_grad_() for tensor in tensors], targets.view(ROWS, WIDTH)


@pytest.mark.parametrize("deferred", [True, False])
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("targets_kept", [0, 1, 21, ROWS * WIDTH])
def test_objective_and_gradients_equal_autograds(monkeypatch, deferred, softcap, targets_kept):
    monkeypatch.setattr(cpu.Cpu, "logits_per_chunk", 7 * VOCABULARY)
    tensors, targets = problem(targets_kept)
    logits = F.linear(*tensors)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    nats = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    z_loss = 0.3 * logits[targets >= 0].exp().sum(-1).log().square().sum()
    wanted = torch.autograd.grad(nats.sum() + z_loss, tensors, retain_graph=True)

    output = DeferredLogits(*tensors, softcap) if deferred else logits
    found = cross_entropy(output, targets, Kernels(), tokens_to_score(targets), 0.3)
    exactly = {"rtol": 0, "atol": 1e-11}
    torch.testing.assert_close(tuple(found), (nats.sum() + z_loss, nats, z_loss), **exactly)
    torch.testing.assert_close(torch.autograd.grad(found.objective, tensors), wanted, **exactly)


@pytest.mark.parametrize(("frozen", "products"), [(False, 3), (True, 2)])
def test_the_head_runs_only_at_targets_and_a_frozen_one_gets_no_gradient(
    monkeypatch, frozen, products
):
    # The counter does not know the in-place `addmm_`.
    monkeypatch.setattr(cpu.Cpu, "add_product", lambda _, total, a, b, add: add(total, a @ b))
    (hidden, weight, _), targets = problem(32)
    output = DeferredLogits(hidden, weight.requires_grad_(not frozen))
    with FlopCounterMode(display=False) as counter:
        cross_entropy(output, targets, Kernels(), tokens_to_score(targets)).objective.backward()
    assert counter.get_total_flops() == products * 2 * 32 * HIDDEN * VOCABULARY


def with_z_loss(folder, weight):
    training = {"train_iters": 2, "precision": "float64", "z_loss": weight}
    return tiny(folder, training=training, validation={"eval_interval": 1})


def test_it_changes_the_updates_but_is_part_of_no_reported_loss(tmp_path):
    plain, pressed = with_z_loss(tmp_path / "plain", 0), with_z_loss(tmp_path / "pressed", 0.1)
    train(plain)
    results = train(pressed)
    before, after = records(plain, "train"), records(pressed, "train")
    assert after[0]["loss"] == before[0]["loss"] and after[1]["loss"] != before[1]["loss"]
    # Logits that start near 0 have a log-partition a little over the log of the vocabulary, 5.56.
    assert "aux" not in before[0] and 0.1 * 5.56**2 < after[0]["aux"]["z_loss"] < 0.1 * 6.2**2
    assert not any(record.get("aux") for record in records(pressed, "validation"))
    again = evaluate(changed(pressed, training={"z_loss": 0}))
    assert {n: r["loss"] for n, r in again.items()} == {n: r["loss"] for n, r in results.items()}


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", [{"tp": 2, "pp": 2}, {"cp": 2}])
def test_it_is_the_same_on_every_layout(tmp_path, parallelism):
    alone = with_z_loss(tmp_path, 0.1)
    spread = changed(alone, run_dir=tmp_path / "spread", parallelism=parallelism)
    train(alone)
    train(spread, 4)
    assert_same_run(spread, alone, 1e-10)
