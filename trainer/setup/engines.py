"""Builds a job's engine, and finds the largest micro-batches that fit in memory.

An `auto` micro-batch size is found by rehearsal: each rank tries sizes on a throwaway copy of its
part of the model, with made-up rows shaped like the heaviest real ones. A rehearsal's collectives
reach no other rank, so a rank that runs out of memory leaves nobody waiting.
"""

from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from ...checkpointing.checkpoint import Checkpoint
from ...data.rows.heaviest_batch import heaviest_batch, heaviest_images
from ..engine.backoff import Backoff, CapFiles
from ..engine.batch_plan import BatchPlan
from ..engine.engine import Engine
from ..engine.forward import ModelWithLoss
from ..engine.gate import Gate, SpikeGate
from ..engine.loss import Kernels
from ..engine.optimizer import Optimizer, parameter_groups
from ..engine.rehearsal import Headroom, rehearse
from ..engine.search import BackoffPolicy, allocating_the_model
from ..parallel.blocks import Execution
from ..parallel.mesh import Mesh
from ..parallel.sharding import ShardedModel
from ..parallel.world import World
from ..training.seeds import derived_seed
from .job import Job

Rehearser = Callable[[BatchPlan, bool, Execution], None]


def new_engine(job: Job, mesh: Mesh, execution: Execution, model: nn.Module) -> Engine:
    """Shards `model` and wraps it in an engine, with an optimizer if the job trains.

    If `model` is on the meta device, the caller must still fill in the weights' values.
    """
    kernels = Kernels().compiled() if execution.compile else Kernels()
    z_weight = job.recipe.training.z_loss
    new_stage = partial(ModelWithLoss, dtype=execution.dtype, kernels=kernels, z_weight=z_weight)
    spec, config = job.model_spec, job.recipe.optimizer
    groups = parameter_groups(model, spec, config) if job.train_plan else None
    sharded = ShardedModel(model, spec.plan, mesh, execution, new_stage, spec.has_base)
    optimizer = Optimizer(sharded, groups, config) if groups else None
    spikes = job.recipe.training.spikes
    gate = SpikeGate(mesh.device, spikes) if spikes else Gate(mesh.device)
    return Engine(sharded, optimizer, gate, execution, job.recipe.data.seq_len)


def start_engine(
    job: Job,
    mesh: Mesh,
    user_model: nn.Module | None,
    weights: Checkpoint | None = None,
    *,
    resume: bool = False,
) -> Engine:
    """Builds the run's engine, with the checkpoint's `weights` or else the model's initial ones.

    With `resume`, the optimizer's state is loaded from the checkpoint too.
    """
    world, weights = mesh.world, weights if job.model_spec.loads_checkpoint else None
    torch.manual_seed(derived_seed(job.recipe.seed))
    with world.together("loading the model"), allocating_the_model():
        # A single process trains the user's model in place. Several ranks train a copy, because
        # sharding would take the original apart.
        model = user_model if user_model is not None and world.size == 1 else job.model_spec.build()
    on_meta = any(parameter.is_meta for parameter in model.parameters())
    if user_model is not None and world.host and not on_meta:
        for tensor in chain(model.parameters(), model.buffers()):  # ranks may differ in their seeds
            dist.broadcast(tensor.detach(), src=0, group=world.host)
    with world.together("filling in the weights"), allocating_the_model():
        engine = new_engine(job, mesh, job.execution(mesh.device.defaults), model.train())
        if on_meta and (fill := job.model_spec.plan.initialize):
            # Buffers are filled even with a checkpoint, which lacks the non-persistent ones.
            engine.model.fill(fill, weights=weights is None or job.model_spec.has_base)
    del model  # under PP, this frees the other stages' layers before the checkpoint is read
    if weights:
        weights.load(engine.tensors() if resume else engine.weights(), world.host)
    return engine


@allocating_the_model()
def throwaway_engine(job: Job, mesh: Mesh, execution: Execution) -> Engine:
    """Builds an engine that uses as much memory as the real one, without loading real weights."""
    model = job.model_spec.build()
    on_meta = any(parameter.is_meta for parameter in model.parameters())
    engine = new_engine(job, mesh, execution, model.train())
    if on_meta:
        engine.model.zero()
        if fill := job.model_spec.plan.initialize:
            # Buffers and integer parameters need real values, as a forward pass may index by them.
            engine.model.fill(fill, weights=False)
    return engine


def rehearser(job: Job, world: World, headroom: Headroom) -> Rehearser:
    """Returns a function that rehearses a batch plan, for training or for validation.

    Every rank must call `rehearser`, but the function that it returns runs on one rank alone.
    """
    mesh, seq_len = Mesh(world, job.layout, rehearsal=True), job.recipe.data.seq_len
    shapes, unpacked = cache(job.row_shapes), not job.model_spec.isolates_documents

    def attempt(plan: BatchPlan, training: bool, execution: Execution) -> None:
        headroom.hold()
        sizes = shapes(training), plan.micro_batch_size, seq_len
        # A new engine each time, as a failure leaves FSDP half-way through a step.
        engine = throwaway_engine(job, mesh, execution)
        for rows in filter(
            None, (heaviest_batch(*sizes, unpacked=unpacked), heaviest_images(*sizes))
        ):
            rehearse(engine, plan, training, rows)

    return attempt


def fit_micro_batches(
    job: Job, world: World, eval_plan: BatchPlan, policy: BackoffPolicy, folder: Path | None
) -> tuple[Backoff | None, Backoff]:
    """Finds micro-batch sizes that fit, and returns a `Backoff` for training and for validation.

    Every rank must call this, before the real model takes up its memory. The first `Backoff` is
    None if the job does not train.
    """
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
        torch.compiler.reset()  # having seen several sizes, it would compile for dynamic shapes
    device.reclaim()
    device.reset_peak_memory()  # so that the run does not report the search's peak
    return training, validation
