"""Each whole matrix is worked on by one rank, so Muon is the same on every layout."""

from collections import Counter
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from heldout.checkpointing.index import LocalBlock
from heldout.trainer import devices
from heldout.trainer.engine.muon import orthogonalise
from heldout.trainer.parallel import matrix_schedule
from heldout.trainer.parallel.matrix_schedule import schedule
from heldout.trainer.parallel.whole_matrices import WholeMatrices
from heldout.trainer.parallel.world import World
from tests.collectives import Collectives
from tests.ranks import run_ranks
from tests.runs import assert_same_run, changed, tensors, tiny, train
from tests.trainer.model.folders import starting_from, write_model

LLAMA_70B = [(8192, 8192)] * 2 + [(1024, 8192)] * 2 + [(28672, 8192)] * 2 + [(8192, 28672)]


def row_shards(shapes, shards, copies):
    """Each rank's blocks, as FSDP cuts them."""

    def block(shape, index):
        rows = shape[0] // shards
        return LocalBlock(shape, "F32", "", (index * rows, 0), (rows, shape[1]))

    kinds = [{shape: block(shape, index) for shape in set(shapes)} for index in range(shards)]
    return [{str(n): kind[shape] for n, shape in enumerate(shapes)} for kind in kinds] * copies


@pytest.mark.slow
@pytest.mark.parametrize(("shards", "copies"), [(512, 1), (64, 8), (32, 1)])
def test_llama_70b_is_balanced_and_each_round_is_bounded(shards, copies):
    rounds, loads = schedule(row_shards(LLAMA_70B * 80, shards, copies)), Counter()
    assert sorted(int(m.name) for each in rounds for m in each) == list(range(560))
    for each in rounds:
        owned = Counter()
        for matrix in each:
            short, long = sorted(LLAMA_70B[int(matrix.name) % 7])
            owned[matrix.owner] += short * long
            loads[matrix.owner] += short**2 * (2 * long + short)
        assert max(owned.values()) <= 28672 * 8192
        assert owned.total() / shards <= 2**29
    dearest = 8192**2 * (2 * 28672 + 8192)
    assert max(loads.values()) <= max(dearest, 1.05 * loads.total() / (shards * copies))
    assert len(rounds) <= 2 + 560 // shards


PLACED = {
    "uneven": ((7, 5), [Shard(0), Shard(1)]),
    "empty shards": ((3, 6), [Shard(0), Shard(0)]),
    "copies": ((6, 9), [Replicate(), Shard(0)]),
    "more copies": ((6, 9), [Replicate(), Shard(0)]),
    "whole": ((6, 9), [Replicate(), Replicate()]),
    "fsdp over tp": ((8, 5), [_StridedShard(0, split_factor=2), Shard(0)]),
    "interleaved": ((8, 5), [Replicate(), _StridedShard(0, split_factor=2)]),
    "whole experts": ((5, 4, 6), [Shard(0), Shard(0)]),
    "cut experts": ((2, 6, 4), [Shard(1), Shard(0)]),
}


def _exchange(round_size):
    """Returns how many matrices this rank worked on, and how many messages it sent."""
    cpu = devices.of(torch.device("cpu"))
    world = World(cpu, timedelta(minutes=1), dist.get_rank(), 4, dist.group.WORLD)
    mesh, counts = init_device_mesh("cpu", (2, 2)), []
    torch.manual_seed(0)
    wholes = {name: torch.randn(shape, dtype=torch.float64) for name, (shape, _) in PLACED.items()}

    def placed(name, whole):
        return distribute_tensor(whole.clone(), mesh, PLACED[name][1], src_data_rank=None)

    def counted(stack):
        counts.append(len(stack))
        return orthogonalise(stack)

    sharded = {name: placed(name, whole) for name, whole in wholes.items()}
    shards = {name: tensor.to_local() for name, tensor in sharded.items()}
    if world.rank == 3:  # it has no gradient
        del shards["uneven"]
    wholes["uneven"][4:, 3:] = 0
    with patch.object(matrix_schedule, "OWNED_PER_ROUND", round_size), Collectives() as seen:
        WholeMatrices(sharded, world, torch.float64).replace(shards, counted)
    for name, shard in shards.items():
        matrices = wholes[name].view(-1, *wholes[name].shape[-2:])
        result = torch.cat([orthogonalise(one[None]) for one in matrices]).view(wholes[name].shape)
        torch.testing.assert_close(shard, placed(name, result).to_local(), rtol=0, atol=1e-12)
    return sum(counts), sum(call.name == "send" for call in seen.calls)


def _exchange_then_train(runs):
    exchanges = _exchange(2**25), _exchange(1)
    for values in runs:
        train(values)
    return exchanges


def moving(whole, layouts, name="moving"):
    """The recipes of a run that takes one step on each layout."""
    values = changed(whole, run_dir=f"{whole['run_dir']}-{name}", training={"exit_interval": 1})
    return [changed(values, parallelism=axes) for axes in layouts]


def in_float64(values, steps):
    training = {"precision": "float64", "train_iters": steps, "global_batch_size": 5}
    quiet = {"sets": ..., "eval_interval": ...}
    training["micro_batch_size"] = 2
    return changed(values, optimizer={"name": "muon"}, training=training, validation=quiet)


DENSE = [
    {"tp": 2},
    {"dp_replicate": 2, "cp": 2},
    {"pp": 2, "virtual_stages": 2, "dp_replicate": 2},
]
SPARSE = [{"ep": 2}, {"ep": 2, "tp": 2}]
ADAPTED = [{}, {"tp": 2}]  # a rank of 2 leaves some shards empty


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Returns what one launch of four ranks found, and the recipes of its runs by kind."""
    root = tmp_path_factory.mktemp("muon")
    sizes = {"num_hidden_layers": 4, "intermediate_size": 22, "tie_word_embeddings": True}
    write_model(root / "experts/model", "mixtral", num_local_experts=6, num_experts_per_tok=2)
    write_model(root / "lora/model", "llama")
    lora = {"lora": {"rank": 2}, "add_tokens": ["<a>"], "freeze": "*.k_proj"}
    cases = {
        "dense": (tiny(root / "dense", model=sizes), DENSE),
        "experts": (starting_from(root / "experts/model"), SPARSE),
        "lora": (starting_from(root / "lora/model", model=lora), ADAPTED),
    }
    runs = {}
    for kind, (values, layouts) in cases.items():
        train(alone := in_float64(values, len(layouts)))
        runs[kind] = alone, moving(alone, layouts)
    steps = [values for _, each in runs.values() for values in each]
    return run_ranks(4, _exchange_then_train, steps, deadline=600), runs


@pytest.mark.slow
def test_each_matrix_is_worked_on_once_with_one_message_each_way_in_a_round(launch):
    one_round, many_rounds = zip(*launch[0], strict=True)
    for ranks in (one_round, many_rounds):
        counts = [count for count, _ in ranks]
        assert sum(counts) == 7 + 5 + 2 and min(counts) >= 2
    assert max(sent for _, sent in one_round) <= 2 * 3 < max(sent for _, sent in many_rounds)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "experts", "lora"])
def test_a_run_that_moves_between_layouts_is_the_same_run(launch, kind):
    alone, (moved, *_) = launch[1][kind]
    assert_same_run(moved, alone, 1e-8)  # and so 1e-6 in the weights
    momenta = tensors(alone, "optimizer.momentum_buffer.")
    assert momenta and all(momentum.any() for momentum in momenta.values())
    torch.testing.assert_close(tensors(moved, "optimizer.momentum_buffer."), momenta)
