import math
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from heldout.checkpointing.checkpoint import open_checkpoint
from tests.checkpointing.saving import make_store, my_rank, world
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

LAYOUTS = ["whole", "fsdp", "hsdp", "tp", "fsdp-tp", "pp-fsdp", "pp-tp"]


def network(seed):
    """Sizes that two and four ranks divide unevenly, down to shards with nothing in them."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 11), nn.Linear(11, 6), nn.Linear(6, 1))


@cache
def two_by_two():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def laid_out(layout, seed):
    model, grid = network(seed), two_by_two()
    if layout.endswith("tp"):
        parallelize_module(model, grid["inner"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    if layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
    elif mesh := {"hsdp": grid, "fsdp-tp": grid["outer"], "pp-fsdp": grid["inner"]}.get(layout):
        fully_shard(model, mesh=mesh)
    tensors = dict(model.named_parameters())
    if layout.startswith("pp"):
        last = my_rank() // 2
        tensors = {k: t for k, t in tensors.items() if k.startswith("2") == last or k == "0.weight"}
        if last and layout == "pp-tp":  # the stages cut their tied weight differently
            tensors["0.weight"] = distribute_tensor(network(seed)[0].weight, grid["inner"])
    return tensors


def save_and_load_in_every_layout(root):
    for seed, layout in enumerate(LAYOUTS):
        store = make_store(root / layout, background=seed % 2 == 0)
        store.save(1, laid_out(layout, seed), {})
        store.wait()
    loaded = {}
    for target in LAYOUTS:
        tensors = laid_out(target, seed=99)
        for source in LAYOUTS:
            open_checkpoint(root / source, world()).load(tensors, world())
            loaded[source, target] = {
                key: (t.full_tensor() if isinstance(t, DTensor) else t).tolist()
                for key, t in tensors.items()
            }
    return loaded


def test_every_layout_loads_into_every_other_and_stores_each_value_once(tmp_path):
    ranks = run_ranks(4, save_and_load_in_every_layout, tmp_path)
    for seed, source in enumerate(LAYOUTS):
        expected = network(seed).state_dict()
        for target in LAYOUTS:
            items = [item for loaded in ranks for item in loaded[source, target].items()]
            assert {key for key, _ in items} == expected.keys()
            assert all(values == expected[key].tolist() for key, values in items), (source, target)

        alone, checkpoint = network(99).state_dict(), open_checkpoint(tmp_path / source)
        checkpoint.load(alone, None)
        torch.testing.assert_close(alone, expected, rtol=0, atol=0)

        files = [load_file(path) for path in checkpoint.path.glob("*.safetensors")]
        assert len(files) == 4
        stored = sum(tensor.numel() for file in files for tensor in file.values())
        assert stored == sum(math.prod(tensor.shape) for tensor in expected.values())
