"""Rows that are split over ranks give one process's numbers."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from heldout.trainer import Batch, Recipe, Trainer, devices
from heldout.trainer.engine.engine import Engine
from heldout.trainer.engine.forward import ModelWithLoss
from heldout.trainer.engine.loss import Kernels
from heldout.trainer.engine.micro_batch import MicroBatch
from heldout.trainer.model import document_bounds as planning
from heldout.trainer.model.attention import attend_in_documents, document_bounds
from heldout.trainer.parallel.context import RowSplit
from heldout.trainer.validation.documents import DocumentStore
from tests.ranks import run_ranks
from tests.runs import assert_same_run, changed, records, state, texts, tiny, train, write_texts
from tests.stand_in.gpu import stand_in_gpu
from tests.trainer.inference import asking
from tests.trainer.model.dense_attention import CASES, Problem
from tests.trainer.model.folders import write_model

pytestmark = pytest.mark.slow


def scores_of_each_rank(lengths, ranks, window=None):
    """How many pairs of a query and a key each rank must compute, and how many its tiles hold."""
    problem, needed, computed = Problem([lengths]), [], []
    for rank in range(ranks):
        split = RowSplit(None, rank, ranks).balanced_for(problem.positions)
        positions = split.take(problem.positions)
        tiles = document_bounds(positions, problem.offsets, window, split).tiles.view(-1, 7)
        needed.append(int((positions + 1).clamp(max=window or sum(lengths)).sum()))
        computed.append(int(((tiles[:, 3] - tiles[:, 2]) * (tiles[:, 5] - tiles[:, 4])).sum()))
    return needed, computed


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_one_long_document_is_the_same_work_for_every_rank(ranks):
    needed, computed = scores_of_each_rank([12_288], ranks)
    assert needed == [12_288 * 12_289 // 2 // ranks] * ranks
    assert len(set(computed)) == 1 and computed[0] < 1.05 * needed[0]


@pytest.mark.parametrize(
    ("lengths", "window"),
    [([8192], 512), ([1000] * 8 + [192], None), ([3000, 200, 4000, 992], None)],
)
def test_packed_documents_and_windows_share_the_work_evenly(lengths, window):
    for scores in scores_of_each_rank(lengths, 4, window):
        assert max(scores) < 1.25 * np.mean(scores)


def whole_world(folds=1):
    return RowSplit(dist.group.WORLD, dist.get_rank(), dist.get_world_size(), folds)


def assert_attends_when_split(problem, tolerance, attend=attend_in_documents, folds=1):
    split, window = whole_world(folds), problem.options.window
    bounds = document_bounds(split.take(problem.positions), problem.offsets, window, split)
    output = attend(*map(split.take, problem.inputs[:3]), bounds, problem.options).double()
    expected, close = problem.expected(), {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(split.gather(output), expected, **close)
    ours = [split.sum(gradient) for gradient in problem.gradients(output)]
    torch.testing.assert_close(ours, list(problem.gradients(expected)), **close)


def attend_on_every_path():
    planning.MOST_TILE_QUERIES, planning.MOST_TILE_KEYS = 6, 20
    for path in (nullcontext, partial(stand_in_gpu, exact_flash=True)):
        with path() as gpu:
            for case in CASES.values():
                assert_attends_when_split(Problem([[1, 30, 9, 20], [60]], **case), 1e-12)
                assert_attends_when_split(Problem([[1, 30, 9, 20], [60]], **case), 1e-12, folds=2)
            with patch.object(planning, "DOCUMENTS_PER_LAUNCH", 3):
                assert_attends_when_split(Problem([[1, 30, 9, 20], [60]]), 1e-12)
            counter = CompileCounterWithBackend("aot_eager")
            attend = torch.compile(attend_in_documents, backend=counter, fullgraph=True)
            for lengths in ([[10, 50], [3, 57]], [[60], [60]], [[1] * 60] * 2):
                assert_attends_when_split(Problem(lengths, dtype=torch.float32), 1e-5, attend)
            assert counter.frame_count == 1
    assert gpu.launches


def test_each_kernel_attends_across_ranks_and_is_compiled_once():
    run_ranks(3, attend_on_every_path)


class WithAuxiliaryLosses(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x, window_lengths):
        aux = {"each": self.weight * x * window_lengths, "mean": self.weight * 5}
        return torch.zeros(*x.shape, 2, requires_grad=True), aux


def auxiliary_sums():
    split, inputs = whole_world(), torch.arange(1, 9)[None]
    targets = torch.tensor([[-100, 0, 0, 0, 0, 0, -100, -100]])
    batch = Batch(inputs, targets, torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]]), inputs)
    micro_batch = MicroBatch.of(batch, [5], devices.of(inputs.device), None, split)
    stage = ModelWithLoss(WithAuxiliaryLosses(), True, torch.float32, Kernels())
    stage.run(micro_batch).backward()
    sums = {name: split.sum(total).item() for name, total in micro_batch.aux.items()}
    return sums, split.sum(stage.model.weight.grad).item(), (micro_batch.nats > 0).tolist()


def test_auxiliary_losses_count_each_target_once():
    each = (2 + 3) * 3 + (4 + 5 + 6) * 5
    has_nats = [[False, True, True, True, True, True, False, False]]
    assert run_ranks(2, auxiliary_sums) == [({"each": each, "mean": 25}, each + 25, has_nats)] * 2


def awkward(folder, **changes):
    """A sliding window, tied embeddings, a set of one document, and a prime `seq_len`."""
    model = {"model_type": "mistral", "sliding_window": 11, "tie_word_embeddings": True}
    training = {"train_iters": 2, "global_batch_size": 5, "compile": False}
    return changed(
        tiny(folder, (9, 1), model=model, data={"seq_len": 23}, training=training), **changes
    )


def first_gradients(values, gpu=False):
    """Trains, and returns this rank's gradients of the first step, whole, and its graph breaks."""
    update, gradients = Engine.update, {}

    def noting(engine, micro_batches, step, lr):
        for name, parameter in engine.model.parameters.items() if step == 1 else ():
            gradients[name] = getattr(parameter.grad, "full_tensor", parameter.grad.clone)()
        return update(engine, micro_batches, step, lr)

    with (
        stand_in_gpu(exact_flash=True) if gpu else nullcontext(),
        patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")),
        patch.object(Engine, "update", noting),
    ):
        train(values)
    targets = records(values, "train")[0]["tokens"]
    return {n: (g / targets).numpy() for n, g in gradients.items()}, dict(counters["graph_break"])


def document_nats(values):
    store = DocumentStore(Path(values["run_dir"]))
    return np.concatenate([scored.scores.nats for scored in store.read("validation", 2).values()])


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    values = awkward(tmp_path_factory.mktemp("alone"))
    return values, first_gradients(values)[0]


@pytest.mark.parametrize(
    ("ranks", "parallelism", "training", "gpu"),
    [
        (3, {"cp": 3}, {"activation_checkpointing": "full"}, False),
        (4, {"cp": 4}, {"precision": "fp32", "activation_checkpointing": "selective"}, True),
        (4, {"cp": 2}, {"micro_batch_size": 2, "activation_checkpointing": "selective"}, False),
        (4, {"cp": 2, "tp": 2}, {}, False),
        (4, {"cp": 2, "pp": 2}, {}, False),
        (2, {"cp": 2}, {"compile": True, "activation_checkpointing": "selective"}, False),
    ],
    ids=str,
)
def test_losses_document_scores_and_gradients_are_as_on_one_process(
    one_process, tmp_path, ranks, parallelism, training, gpu
):
    alone, expected = one_process
    values = changed(alone, run_dir=tmp_path, parallelism=parallelism, training=training)
    outcomes = run_ranks(ranks, first_gradients, values, gpu)
    assert not any(breaks for _, breaks in outcomes)
    found = {name: value for gradients, _ in outcomes for name, value in gradients.items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    np.testing.assert_allclose(document_nats(values), document_nats(alone), rtol=1e-5)
    assert_same_run(values, alone, 1e-5)


def test_a_checkpoint_saved_under_cp_resumes_on_other_layouts(tmp_path):
    whole = awkward(tmp_path, training={"train_iters": 3, "precision": "float64"})
    train(whole)
    moving = changed(whole, run_dir=tmp_path / "moving", training={"exit_interval": 1})
    for ranks, parallelism in [(3, {"cp": 3}), (2, {"tp": 2}), (2, {"cp": 2})]:
        train(changed(moving, parallelism=parallelism), ranks)
    assert_same_run(moving, whole, 1e-10)
    assert state(moving) == state(whole)


def train_on_loaders(values):
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randint(258, size, generator=generator) for size in ((5, 8), (2, 2), (3, 14))]
    given = {"train_loader": batches, "validation_loaders": {"own": batches[1:]}}
    Trainer(Recipe.model_validate(values), **given).train()


def test_a_users_loaders_may_yield_rows_of_any_width(tmp_path):
    alone = awkward(tmp_path, data={"train": ...}, validation={"sets": ...})
    split = changed(alone, run_dir=tmp_path / "split", parallelism={"cp": 2})
    train_on_loaders(alone)
    run_ranks(2, train_on_loaders, split)
    assert_same_run(split, alone, 1e-5)


def test_likelihoods_and_generation_are_answered_under_cp(tmp_path):
    reference = write_model(tmp_path / "model", "llama")
    values = asking.recipe_for(tmp_path / "model", parallelism={"cp": 2})
    requests = asking.some_continuations(reference, 2), asking.some_prompts(4)
    for found in run_ranks(4, asking.ask, values, *requests):
        asking.assert_answers(found, reference, *requests)


def train_and_list_folds(values):
    chosen, balanced_for = set(), RowSplit.balanced_for

    def recorded(split, positions):
        chosen.add((split := balanced_for(split, positions)).folds)
        return split

    with patch.object(RowSplit, "balanced_for", recorded):
        train(values)
    return chosen


def test_rows_that_are_folded_differently_in_each_micro_batch_give_the_same_run(tmp_path):
    options = {"train_iters": 2, "global_batch_size": 3, "micro_batch_size": 1}
    alone = tiny(tmp_path, data={"seq_len": 1024}, training=options)
    write_texts(tmp_path / "train.jsonl", texts(12, longest=900))
    train(alone)
    split = changed(alone, run_dir=tmp_path / "split", parallelism={"cp": 2})
    assert run_ranks(2, train_and_list_folds, split)[0] == {1, 2, 4}
    assert_same_run(split, alone, 1e-5)
