"""What a user is told when a run ends before its first step."""

import os
import signal
from pathlib import Path

import pytest
import torch

from heldout.trainer import RunError
from heldout.trainer.parallel.sharding import ShardedModel
from heldout.trainer.training.signals import announcing_fatal_signals
from tests.ranks import try_ranks
from tests.runs import SIZES, changed, evaluate, save, tiny, train
from tests.trainer.command import heldout


def signalled_in_start_up(number, recipe, errors):
    from heldout.trainer.setup import run

    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
    run.build_parts = lambda *args, **options: signal.raise_signal(number)
    heldout("train", recipe)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_schedulers_signal_before_training_leaves_a_message(tmp_path, number):
    recipe, errors = save(tiny(tmp_path), tmp_path / "recipe.yaml"), tmp_path / "errors"
    [outcome] = try_ranks(1, signalled_in_start_up, number, recipe, errors)
    assert outcome.exit_code == -number
    assert f"Ended by {number.name}. It was not training" in errors.read_text()


def test_one_of_several_ranks_stays_quick_for_torchrun_to_end(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    before = signal.getsignal(signal.SIGTERM)
    with announcing_fatal_signals():
        assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.slow
@pytest.mark.parametrize("size", ["auto", 2])
def test_weights_that_do_not_fit_are_not_blamed_on_the_batch(tmp_path, monkeypatch, size):
    attempts = []

    def allocate(*args, **options):
        attempts.append(args)
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(ShardedModel, "__init__", allocate)
    values = tiny(
        tmp_path, training={"micro_batch_size": size}, validation={"eval_micro_batch_size": size}
    )
    with pytest.raises(RunError, match=r"^out of memory for the model's weights.*model\.lora"):
        train(values)
    assert len(attempts) == 1


@pytest.mark.slow
def test_an_adapter_whose_base_was_pruned_says_so(tmp_path, capsys):
    first = tiny(tmp_path, training={"exit_interval": 2}, checkpoint={"keep_last": 1})
    train(first)
    second = changed(
        first,
        run_dir=tmp_path / "second",
        model=SIZES | {"lora": {"rank": 2}},
        checkpoint={"finetune_from": first["run_dir"]},
    )
    train(second)
    assert "keep_last may prune it" in capsys.readouterr().out
    train(first)
    assert not Path(first["run_dir"], "checkpoints/step-00000002").exists()
    with pytest.raises(RunError, match=r"step-00000002, cannot be read: .* pruned .*keep_last"):
        evaluate(second)
