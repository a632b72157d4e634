"""TP ranks whose slices of the vocabulary differ in size make the same collectives."""

import random
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from heldout.trainer.devices.cpu import Cpu
from heldout.trainer.engine.loss import Kernels, cross_entropy
from heldout.trainer.model.interface import DeferredLogits
from tests.collectives import Collectives
from tests.ranks import run_ranks
from tests.runs import assert_same_run, changed, tiny, train

pytestmark = pytest.mark.slow


def _losses_over_uneven_sizes():
    mesh, rng, traces = init_device_mesh("cpu", (dist.get_world_size(),)), random.Random(0), []
    for vocabulary in [1, 2, 5, *rng.choices(range(3, 40), k=60)]:  # some slices are empty
        tokens, chunk = rng.randint(1, 30), rng.randint(1, 100)
        torch.manual_seed(0)
        hidden, whole = (torch.randn(*s, 3).double() for s in [(1, tokens), (vocabulary,)])
        targets = torch.randint(vocabulary, (1, tokens))
        weight = distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)
        inputs = [x.requires_grad_() for x in (hidden, weight, whole)]
        with patch.object(Cpu, "logits_per_chunk", chunk), Collectives() as seen:
            total, *_ = cross_entropy(DeferredLogits(hidden, weight), targets, Kernels())
            for_hidden, for_weight = torch.autograd.grad(total, inputs[:2])
        expected = F.cross_entropy(hidden[0] @ whole.T, targets[0], reduction="sum")
        torch.testing.assert_close(
            (total, for_hidden + 0, for_weight.full_tensor()),
            (expected, *torch.autograd.grad(expected, (hidden, whole))),
        )
        traces.append([(call.name, call.size) for call in seen.calls])
    return traces


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_no_ranks_collectives_depend_on_its_own_slice(ranks):
    first, *others = run_ranks(ranks, _losses_over_uneven_sizes, deadline=90)
    assert len({len(trace) for trace in first}) > 5 and others == [first] * (ranks - 1)


def test_a_vocabulary_that_puts_one_rank_just_past_a_chunk_equals_one_process(tmp_path):
    alone = tiny(
        tmp_path,
        counts=(),
        model={"vocab_size": 32_769},
        data={"seq_len": 512},
        training={"train_iters": 1, "global_batch_size": 3, "micro_batch_size": 3},
    )
    divided = changed(alone, run_dir=tmp_path / "divided", parallelism={"tp": 2})
    train(alone)
    train(divided, 2)
    assert_same_run(divided, alone, 1e-5)
