"""A job on this machine's ranks: its engine, and the micro-batches that fit."""

from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from ...checkpointing.checkpoint import Checkpoint
from ...data.rows.crowding import heaviest_batch
from ..engine.backoff import Backoff, CapFiles
from ..engine.batch_plan import BatchPlan
from ..engine.engine import Engine
from ..engine.forward import ModelWithLoss
from ..engine.loss import Kernels
from ..engine.optimizer import AdamW
from ..engine.rehearsal import Headroom, rehearse
from ..engine.search import BackoffPolicy
from ..parallel.blocks import Execution
from ..parallel.mesh import Mesh
from ..parallel.sharding import ShardedModel
from ..parallel.world import World
from ..training.seeds import derived_seed
from .job import Job

Rehearser = Callable[[BatchPlan, bool, Execution], None]


def new_engine(job: Job, mesh: Mesh, execution: Execution, model: nn.Module) -> Engine:
    """A model that starts on the meta device has no values in its weights yet."""
    kernels = Kernels().compiled() if execution.compile else Kernels()
    new_stage = partial(ModelWithLoss, dtype=execution.dtype, kernels=kernels)
    sharded = ShardedModel(model, job.model_spec.plan, mesh, execution, new_stage)
    optimizer = AdamW(sharded.parameters, job.recipe.optimizer) if job.train_plan else None
    return Engine(sharded, optimizer, execution, job.recipe.data.seq_len)


def start_engine(
    job: Job,
    mesh: Mesh,
    user_model: nn.Module | None,
    weights: Checkpoint | None = None,
    *,
    resume: bool = False,
) -> Engine:
    """The run's engine, with the checkpoint's `weights` or else the model's initial ones.

    With `resume`, the optimizer's state is loaded from the checkpoint too.
    """
    world = mesh.world
    torch.manual_seed(derived_seed(job.recipe.seed))
    with world.together("loading the model"):
        # One process trains the user's own object. Sharding would take it apart, so gets a copy.
        model = user_model if user_model is not None and world.size == 1 else job.model_spec.build()
    on_meta = any(parameter.is_meta for parameter in model.parameters())
    if user_model is not None and world.host and not on_meta:
        for tensor in chain(model.parameters(), model.buffers()):  # ranks may differ in their seeds
            dist.broadcast(tensor.detach(), src=0, group=world.host)
    with world.together("filling in the weights"):
        engine = new_engine(job, mesh, job.execution(mesh.device.defaults), model.train())
        if on_meta and (fill := job.model_spec.plan.initialize):
            # No checkpoint holds a buffer that is not persistent, so those are always filled.
            engine.model.fill(fill, weights=weights is None)
    if weights:
        weights.load(engine.tensors() if resume else engine.weights(), world.host)
    return engine


def throwaway_engine(job: Job, mesh: Mesh, execution: Execution) -> Engine:
    """An engine that takes the real one's memory, for which no weights are read or drawn."""
    model = job.model_spec.build_unloaded()
    on_meta = any(parameter.is_meta for parameter in model.parameters())
    engine = new_engine(job, mesh, execution, model.train())
    if on_meta:
        engine.model.zero()
        if fill := job.model_spec.plan.initialize:
            engine.model.fill(fill, weights=False)  # a forward pass may index with the others
    return engine


def rehearser(job: Job, world: World, headroom: Headroom) -> Rehearser:
    """A function that tries a plan, for training or not, on this rank alone. Collective."""
    mesh, seq_len = Mesh(world, job.layout, rehearsal=True), job.recipe.data.seq_len
    shapes, unpacked = cache(job.row_shapes), not job.model_spec.isolates_documents

    def attempt(plan: BatchPlan, training: bool, execution: Execution) -> None:
        headroom.hold()
        rows = heaviest_batch(shapes(training), plan.micro_batch_size, seq_len, unpacked=unpacked)
        # A new engine each time, as a failure leaves FSDP half-way through a step.
        rehearse(throwaway_engine(job, mesh, execution), plan, training, rows)

    return attempt


def fit_micro_batches(
    job: Job, world: World, eval_plan: BatchPlan, policy: BackoffPolicy, folder: Path | None
) -> tuple[Backoff | None, Backoff]:
    """Training's and validation's, found before the real model takes up its memory."""
    device, execution = world.device, job.execution(world.device.defaults)
    devices = sorted(set(world.gather(f"{device.name} with {device.capacity} bytes")))
    # Runs store this text, so renaming a field of `Layout` or `Execution` makes them search again.
    setting = f"{devices}, {job.layout}, {execution}, seq_len {job.recipe.data.seq_len}"

    with closing(Headroom(device)) as headroom:
        attempt = rehearser(job, world, headroom)

        def fit(key: str, plan: BatchPlan, training: bool) -> Backoff:
            def try_plan(smaller: BatchPlan) -> None:
                attempt(smaller, training, execution)

            return Backoff.fitted(plan, try_plan, setting, policy, world, CapFiles(key, folder))

        plan = job.train_plan
        training = fit("training.micro_batch_size", plan, training=True) if plan else None
        validation = fit("validation.eval_micro_batch_size", eval_plan, training=False)
    if execution.compile:
        torch.compiler.reset()  # having seen several sizes, it would compile for any size
    device.reset_peak_memory()  # the search's is not the run's
    return training, validation
