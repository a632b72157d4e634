"""`heldout tune`: time micro-batch sizes and activation checkpointing modes, to find the fastest.

The fastest micro-batch is not always the largest that fits. So for each mode, the command finds the
largest size, then times real training steps at that size and at a few halvings of it.
"""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from rich.table import Table

from ...data.rows.batch import Batch, LocalBatch
from ..devices import release_memory
from ..devices.cpu import keep_freed_memory
from ..engine.batch_plan import BatchPlan
from ..engine.search import NothingFitsError, find_batch_size
from ..errors import RunError
from ..parallel.blocks import Execution
from ..parallel.config import Recompute
from ..parallel.mesh import Mesh
from ..recipe.recipe import Recipe
from ..setup.engines import Rehearser, start_engine
from ..setup.job import Job
from ..setup.session import connect
from ..setup.tune import build_tuning_parts
from ..training.config import TrainingConfig

SIZES_PER_MODE = 4
TIMED_STEPS = 2


class Trial(NamedTuple):
    tokens_per_second: float
    recompute: Recompute
    size: int
    memory_gb: float


def tune(recipe: Recipe) -> None:
    keep_freed_memory()
    with ExitStack() as stack:
        session = connect(recipe, stack)
        world, console = session.world, session.console
        parts = build_tuning_parts(recipe, world)
        job, trials = parts.job, []
        assert job.train_plan is not None
        widest = job.train_plan.capped(job.train_plan.local_batch_size)
        modes: list[Recompute] = ["none", "selective", "full"]
        for mode in modes:
            training = recipe.training.model_copy(update={"activation_checkpointing": mode})
            variant = replace(job, recipe=recipe.model_copy(update={"training": training}))
            execution = variant.execution(world.device.defaults)
            fits = partial(_try_size, parts.rehearse, widest, execution)
            try:
                cap = find_batch_size(fits, widest.micro_batch_size, parts.policy)
            except NothingFitsError:
                cap = 0
            finally:
                parts.headroom.close()
            cap = min(world.gather(cap))
            halves = (cap >> times for times in range(SIZES_PER_MODE))
            for plan in dict.fromkeys(widest.capped(size) for size in halves if size):
                console.say(f"timing micro-batch {plan.micro_batch_size}, checkpointing {mode}")
                trials.append(_time(variant, parts.mesh, plan))
        if not trials:
            raise RunError("a micro-batch of 1 does not fit; use more ranks, TP or PP")

        table = Table("checkpointing", box=None)
        for heading in ("micro-batch", "tokens/s", "peak GB"):
            table.add_column(heading, justify="right")
        for speed, mode, size, memory in trials:
            table.add_row(mode, str(size), f"{speed:,.0f}", f"{memory:.2f}")
        console.table(table)
        console.say(_lines_to_keep(recipe.training, widest, max(trials)))


def _try_size(attempt: Rehearser, plan: BatchPlan, execution: Execution, size: int) -> None:
    attempt(plan.with_size(size), True, execution)


def _lines_to_keep(config: TrainingConfig, plan: BatchPlan, fastest: Trial) -> str:
    values: dict[str, object] = {
        "global_batch_size": plan.global_batch_size,
        "micro_batch_size": fastest.size,
        "activation_checkpointing": fastest.recompute,
    }
    for key in ("per_device_batch_size", "gradient_accumulation_steps"):
        if getattr(config, key):  # it would contradict the new micro-batch
            values[key] = "null"
    return "\nKeep these lines:\ntraining:" + "".join(f"\n  {k}: {v}" for k, v in values.items())


def _time(job: Job, mesh: Mesh, plan: BatchPlan) -> Trial:
    """Times whole training steps on the run's first rows, after one step to warm up.

    Every rank must call this. The result has the slowest rank's speed and the highest peak memory.
    """
    release_memory()
    torch.compiler.reset()
    mesh.device.reset_peak_memory(reset_process_peak=True)
    engine, seq_len = start_engine(job, mesh, None), job.recipe.data.seq_len
    mine = range(mesh.replica, plan.global_batch_size, plan.replicas)
    rows = Batch.of({key: torch.zeros(len(mine), seq_len).long() for key in ("inputs", "targets")})
    if job.train_rows:
        rows = Batch.stack([job.train_rows[index] for index in mine], seq_len)
    local_batch, seconds = LocalBatch(rows, plan.sizes(plan.global_batch_size)), []
    for step in range(1, TIMED_STEPS + 2):
        started = time.perf_counter()
        engine.update(engine.accumulate(local_batch, plan), step, lr=0.0)
        mesh.device.synchronize()
        seconds.append(time.perf_counter() - started)
    everyone = mesh.world.gather((min(seconds[1:]), mesh.device.peak_memory() / 1e9))
    slowest, memory = map(max, zip(*everyone, strict=True))
    speed = plan.global_batch_size * seq_len / slowest
    return Trial(speed, job.recipe.training.recompute, plan.micro_batch_size, memory)
