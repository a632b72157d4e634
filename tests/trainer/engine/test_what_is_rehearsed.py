"""The search tries what the run will do, on a model that costs nothing to make."""

import re
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch import nn

from heldout.trainer import ParallelPlan
from heldout.trainer.engine.forward import ModelWithLoss
from heldout.trainer.model.hf.lazy import LazyTensor
from tests.ranks import run_ranks
from tests.runs import changed, records, train
from tests.trainer.engine.scarce import Limit
from tests.trainer.model.folders import starting_from, write_model
from tests.trainer.model.test_transformers_model import SMALL
from tests.trainer.saving.events import said
from tests.trainer.test_own_model import recipe, trainer

pytestmark = pytest.mark.slow


@pytest.fixture
def unpacked(tmp_path):
    """A run of a model that is given one document to a row."""
    write_model(folder := tmp_path / "model", "bloom", sizes=SMALL)
    return starting_from(folder, data={"seq_len": 64}, training={"train_iters": 6})


def test_the_weights_are_read_once_however_many_sizes_are_tried(unpacked):
    read, reads = LazyTensor.__getitem__, Counter()

    def counted(tensor, block):
        reads[id(tensor)] += 1
        return read(tensor, block)

    with (
        patch.object(LazyTensor, "__getitem__", counted),
        Limit(training=20, validation=2).applied() as failed,
    ):
        train(unpacked)
    assert len(failed) > 5 and set(reads.values()) == {1}


def test_no_step_is_heavier_than_what_the_search_accepted(unpacked):
    forward, tokens, failed = ModelWithLoss.forward, [], []

    def limited(stage, x):
        if torch.is_grad_enabled():
            (tokens if x.numel() <= 500 else failed).append((x.numel(), bool(x.any())))
            if x.numel() > 500:
                raise torch.OutOfMemoryError("injected")
        return forward(stage, x)

    with patch.object(ModelWithLoss, "forward", limited):
        train(unpacked)
    real = [size for size, is_text in tokens if is_text]
    (rows,) = {record["micro_batch_size"] for record in records(unpacked, "train")}
    assert failed and not any(is_text for _, is_text in failed)
    assert max(real) > 1.5 * rows * 64  # so rows of one document would have misled it


class Permuted(nn.Module):
    """Indexes with a buffer of each kind, and with a frozen parameter."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 11)
        self.register_buffer("saved", torch.arange(11))
        self.register_buffer("unsaved", torch.arange(11), persistent=False)
        self.frozen = nn.Parameter(torch.arange(11), requires_grad=False)

    def forward(self, x):
        # Counted from 1, so that neither zeros nor stale memory will do.
        return self.table(self.frozen[self.unsaved[self.saved[x] - 1] - 1] - 1)


def initialize(name, like):
    return torch.randn(like.shape) if name == "table.weight" else torch.arange(11, 0, -1)


def _train_permuted(values):
    with torch.device("meta"):
        model = Permuted()
    trainer(values, model, ParallelPlan(initialize=initialize)).train()


def test_a_meta_models_indices_have_their_values_in_the_search_and_after_a_resume(tmp_path):
    searched = recipe(tmp_path, training={"exit_interval": 2})
    fixed = changed(
        recipe(tmp_path / "fixed"),
        training={"micro_batch_size": 4},
        validation={"eval_micro_batch_size": 4},
    )
    for values in (searched, searched, fixed):
        run_ranks(1, _train_permuted, values)
    assert [r["loss"] for r in records(searched)] == [r["loss"] for r in records(fixed)]


def test_fractions_for_an_integer_buffer_get_one_warning(tmp_path, capsys):
    def careless(name, like):
        return initialize(name, like) + 0.5 * (name == "saved")

    with torch.device("meta"):
        model = Permuted()
    trainer(recipe(tmp_path), model, ParallelPlan(initialize=careless)).train()
    assert re.findall(r"gave (\w+) values that torch.int64 cannot", said(capsys)) == ["saved"]
