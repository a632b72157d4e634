"""How long training pauses for a background save, against a synchronous one.

Saves fp32 weights of the shapes of SmolLM2-135M with both AdamW moments, from one process.

With --planning, instead: how long a rank of 512 takes to plan the save and the load of a Llama 70B
checkpoint. That needs no tensor's data, and leaves out the time that messages spend on the network.
"""

import argparse
import multiprocessing
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from heldout.checkpointing.index import LocalBlock, local_blocks
from heldout.checkpointing.index_file import INDEX, dump_index, parse_index
from heldout.checkpointing.load_plan import plan_load
from heldout.checkpointing.save_plan import inventory, plan_save
from heldout.checkpointing.store import CheckpointStore

VOCABULARY, WIDTH, KEY_WIDTH, MLP_WIDTH, LAYERS = 49152, 576, 192, 1536, 30
KINDS = ["model", "optimizer.exp_avg", "optimizer.exp_avg_sq"]


class Layout(NamedTuple):
    pp: int = 1
    replicate: int = 1
    shard: int = 1
    tp: int = 1


class Weight(NamedTuple):
    shape: tuple[int, ...]
    tp_dim: int | None  # None: every TP rank has all of it


RANKS = 512
LAYOUTS = {
    "FSDP512": Layout(shard=512),
    "TP8 FSDP64": Layout(shard=64, tp=8),
    "PP4 TP8 FSDP16": Layout(pp=4, shard=16, tp=8),
    "HSDP 2x256": Layout(replicate=2, shard=256),
}
LAYERS_70B = 80
NORM_70B, EMBEDDING_70B = Weight((8192,), None), Weight((128256, 8192), 0)
LAYER_70B = {
    "input_layernorm": NORM_70B,
    "self_attn.q_proj": Weight((8192, 8192), 0),
    "self_attn.k_proj": Weight((1024, 8192), 0),
    "self_attn.v_proj": Weight((1024, 8192), 0),
    "self_attn.o_proj": Weight((8192, 8192), 1),
    "post_attention_layernorm": NORM_70B,
    "mlp.gate_proj": Weight((28672, 8192), 0),
    "mlp.up_proj": Weight((28672, 8192), 0),
    "mlp.down_proj": Weight((8192, 28672), 1),
}


def training_tensors(device: str) -> dict[str, torch.Tensor]:
    layer = [(WIDTH, WIDTH), (KEY_WIDTH, WIDTH), (WIDTH,), (MLP_WIDTH, WIDTH)] * 2
    shapes = [(VOCABULARY, WIDTH), (WIDTH,), *[*layer, (WIDTH, MLP_WIDTH)] * LAYERS]
    return {
        f"{kind}.{i}": torch.rand(shape, device=device)
        for kind in KINDS
        for i, shape in enumerate(shapes)
    }


def pauses(
    tensors: dict[str, torch.Tensor], folder: Path, saves: int, *, background: bool
) -> list[float]:
    seconds = []
    with tempfile.TemporaryDirectory(dir=folder) as root:
        # Nothing is removed, so that deleting files does not pad the synchronous time.
        store = CheckpointStore(Path(root), None, keep_last=None, background=background)
        for step in range(saves):
            start = time.perf_counter()
            store.save(step, tensors, {"step": step})
            seconds.append(time.perf_counter() - start)
            store.wait()  # a run trains meanwhile
    return seconds


@cache
def stage_weights(stage: int, stages: int) -> dict[str, Weight]:
    weights = {"embed_tokens": EMBEDDING_70B} if stage == 0 else {}
    for layer in range(LAYERS_70B * stage // stages, LAYERS_70B * (stage + 1) // stages):
        weights |= {f"layers.{layer}.{name}": weight for name, weight in LAYER_70B.items()}
    if stage == stages - 1:
        weights |= {"norm": NORM_70B, "lm_head": EMBEDDING_70B}
    return {f"{kind}.{name}.weight": weight for kind in KINDS for name, weight in weights.items()}


def computed_blocks(layout: Layout, rank: int) -> dict[str, LocalBlock]:
    """What a rank holds, by arithmetic, since building 512 ranks' DTensors would take minutes."""
    stage, _, shard, tp = map(int, np.unravel_index(rank, layout))
    weights, blocks = stage_weights(stage, layout.pp), {}
    for weight in set(weights.values()):
        offsets, sizes = [0] * len(weight.shape), list(weight.shape)
        for dim, parts, part in [(weight.tp_dim, layout.tp, tp), (0, layout.shard, shard)]:
            if dim is not None:  # as torch.chunk cuts: the last parts may be short or empty
                full = -(-sizes[dim] // parts)
                start = min(full * part, sizes[dim])
                offsets[dim] += start
                sizes[dim] = min(full, sizes[dim] - start)
        blocks[weight] = LocalBlock(weight.shape, "F32", str(layout), tuple(offsets), tuple(sizes))
    return {key: blocks[weight] for key, weight in weights.items()}


def meta_tensors(layout: Layout, rank: int) -> dict[str, torch.Tensor]:
    """One rank's real DTensors, without data or peers. Checks `computed_blocks` against them."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", tuple(layout), mesh_dim_names=layout._fields)
    data_parallel = mesh["replicate", "shard"] if layout.replicate > 1 else mesh["shard"]
    weights, sharded = stage_weights(mesh["pp"].get_local_rank(), layout.pp), {}
    for weight in set(weights.values()):
        tensor = torch.empty(weight.shape, device="meta")
        if layout.tp > 1:
            placement = Replicate() if weight.tp_dim is None else Shard(weight.tp_dim)
            tensor = distribute_tensor(tensor, mesh["tp"], [placement], src_data_rank=None)
        module = nn.Module()
        module.weight = nn.Parameter(tensor)
        sharded[weight] = fully_shard(module, mesh=data_parallel).weight
    tensors = {key: sharded[weight] for key, weight in weights.items()}
    computed = computed_blocks(layout, rank)
    for key, real in local_blocks(tensors).items():
        assert real.sizes == computed[key].sizes == tensors[key].to_local().shape, key
        assert real.offsets == computed[key].offsets or 0 in real.sizes, key
    return tensors


@contextmanager
def timed(label: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"  {label:<40}{wall:6.2f} s{cpu:6.2f} s of CPU", flush=True)


def time_save_plan(layout: Layout, path: Path) -> None:
    messages = [pickle.dumps(inventory(computed_blocks(layout, rank))) for rank in range(RANKS)]
    tensors = meta_tensors(layout, RANKS - 1)
    with timed("save, each rank"):
        pickle.dumps(inventory(local_blocks(tensors)))
    with timed("save, then rank 0"):
        index, keys_to_write = plan_save([pickle.loads(message) for message in messages])
        text = dump_index(index)
        replies = [pickle.dumps(keys) for keys in keys_to_write]
    received, sent = (sum(map(len, parts)) / 1e6 for parts in (messages, replies))
    print(f"  rank 0 receives {received:.0f} MB, sends {sent:.0f}; index {len(text) / 1e6:.0f} MB")
    path.write_bytes(text)


def time_load_plan(name: str, rank: int, path: Path) -> None:
    tensors = meta_tensors(LAYOUTS[name], rank)
    with timed(f"load on {name}, rank {rank}"):
        plan_load(parse_index(path.read_bytes()), local_blocks(tensors))


def in_new_process(function: Callable[..., None], *args: object) -> None:
    """DTensor's caches assume that a process is one rank for life."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(function, *args).result()


def time_planning(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as root:
        path = Path(root, INDEX)
        for saved_on, layout in LAYOUTS.items():
            print(f"Saved on {saved_on}", flush=True)
            in_new_process(time_save_plan, layout, path)
            for loaded_on, rank in product(LAYOUTS, (0, RANKS // 2 + 3, RANKS - 1)):
                in_new_process(time_load_plan, loaded_on, rank, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--saves", type=int, default=3, help="of each kind; 1.6 GB each")
    parser.add_argument("--planning", action="store_true", help="time planning for 512 ranks")
    args = parser.parse_args()
    if args.planning:
        time_planning(args.folder)
        return
    if args.saves < 2:
        parser.error("--saves must be at least 2")

    tensors = training_tensors(args.device)
    parameters = sum(tensor.numel() for tensor in tensors.values()) / len(KINDS)
    size = sum(tensor.nbytes for tensor in tensors.values())
    print(f"{parameters / 1e6:.1f}M parameters on {args.device}, {size / 1e9:.2f} GB a checkpoint")
    synchronous = statistics.median(pauses(tensors, args.folder, args.saves, background=False))
    first, *later = pauses(tensors, args.folder, args.saves, background=True)
    for label, seconds in [
        ("synchronous (median)", synchronous),
        ("background, first", first),
        ("background, later (median)", statistics.median(later)),
    ]:
        print(f"{label:<28}{seconds:6.2f} s{seconds / synchronous:6.0%}")


if __name__ == "__main__":
    main()
