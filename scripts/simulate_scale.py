"""Builds the first, a middle and the last rank of large jobs in one process, with no GPU.

simulate_scale.py [RECIPE:RANKS ...]      by default, the shipped Llama 8B and 70B recipes

The other ranks are torch's `fake` backend, and tensors have shapes but no memory. Each rank is
sharded as in a real run and makes the search's rehearsal of a step down the CUDA branches, without
compilation. The peak of its live tensors is set beside what `heldout check` estimates.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.nn import Module
from torch.testing._internal.distributed.fake_pg import FakeStore

from heldout.data.rows.batch import Batch
from heldout.data.rows.heaviest_batch import heaviest_batch
from heldout.trainer import Recipe, devices
from heldout.trainer.commands.check_memory import RECENT_GPU, Estimator
from heldout.trainer.engine.engine import Engine
from heldout.trainer.engine.rehearsal import rehearse
from heldout.trainer.model import attention
from heldout.trainer.parallel.mesh import Mesh
from heldout.trainer.parallel.sharding import local_shard
from heldout.trainer.parallel.world import World
from heldout.trainer.setup.engines import throwaway_engine
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
from tests.stand_in.allocations import Allocations  # noqa: E402
from tests.stand_in.gpu import StandIn, stand_in_gpu  # noqa: E402

JOBS = [
    f"{ROOT}/recipes/llama-{model}{suffix}.yaml:{ranks}"
    for model in ("8b", "70b")
    for suffix, ranks in (("", 8), ("-64-gpus", 64), ("-512-gpus", 512))
]


def within(context, function):
    def wrapped(*args, **options):
        with context():
            return function(*args, **options)

    return wrapped


def with_values(function):
    """For work on the host, whose tensors are small and must be real."""
    return within(unset_fake_temporarily, function)


def job_of(path, ranks):
    """With bytes for tokens, which needs no download and leaves the model's sizes as they are."""
    return plan_job(Recipe.load(path, ["data.tokenizer=bytes"]), ranks, UserParts(), training=True)


def simulate(path, ranks, rank):
    """The rank's parameters, the seconds to build it, and its peak bytes at a micro-batch of 1."""
    job = job_of(path, ranks)
    layout, plan = job.layout, job.train_plan.with_size(1)
    execution = replace(job.execution(RECENT_GPU), compile=False)
    rows = heaviest_batch(job.row_shapes(True), 1, job.recipe.data.seq_len, unpacked=False)
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.world_size)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(stand_in_gpu())
        started = time.process_time()
        world = World(devices.of_this_rank(), timedelta(minutes=1), rank, layout.world_size)
        mesh = Mesh(world, layout, rehearsal=True)
        for patched in (
            patch.object(Module, "to_empty", within(lambda: fake, Module.to_empty)),
            patch.object(StandIn, "upload", lambda _, tensor: fake.from_tensor(tensor)),
            patch.object(Engine, "_micro_batches", with_values(Engine._micro_batches)),
            patch.object(attention, "document_bounds", with_values(attention.document_bounds)),
            patch.object(Batch, "concatenate", with_values(Batch.concatenate)),
            # DTensor tries each operator on unsharded tensors, which another mode keeps uncounted.
            patch("torch.distributed.tensor._sharding_prop.detect_fake_mode", lambda: None),
        ):
            stack.enter_context(patched)
        with Allocations(counts=lambda x: getattr(x, "fake_mode", None) is fake) as tracked:
            engine = throwaway_engine(job, mesh, execution)
            seconds = time.process_time() - started
            parameters = sum(local_shard(p).numel() for p in engine.model.parameters.values())
            within(lambda: fake, rehearse)(engine, plan, True, rows)
        return parameters, seconds, tracked.peak


def rows_of(path, ranks):
    """A row of the table for each of three ranks."""
    job = job_of(path, ranks)
    layout, execution = job.layout, job.execution(RECENT_GPU)
    estimator = Estimator(job, job.model_spec.build())
    eager, compiled = (
        estimator.at(layout, replace(execution, compile=setting), job.train_plan.with_size(1)).peaks
        for setting in (False, True)
    )
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["heldout.trainer.api"])
    for rank in (0, layout.world_size // 2, layout.world_size - 1):
        # A new process for each, because DTensor caches by mesh, whatever the rank.
        with ProcessPoolExecutor(1, context) as process:
            parameters, seconds, peak = process.submit(simulate, path, ranks, rank).result()
        stage = rank * layout.pp // layout.world_size
        yield rank, parameters, seconds, peak, eager[stage].total, compiled[stage].total


def main():
    print("| recipe | rank | its parameters | built in | simulated | estimated | compiled |")
    for entry in sys.argv[1:] or JOBS:
        path, _, ranks = entry.rpartition(":")
        for rank, parameters, seconds, *peaks in rows_of(path, int(ranks)):
            cells = Path(path).stem, rank, f"{parameters / 1e6:,.0f}M", f"{seconds:.1f} s"
            sizes = (f"{peak / 1e9:.1f} GB" for peak in peaks)
            print("|", " | ".join(map(str, (*cells, *sizes))), "|", flush=True)


if __name__ == "__main__":
    main()
