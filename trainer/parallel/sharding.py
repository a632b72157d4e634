"""Turns a plain model into the sharded stages that this rank runs.

The model is first split into pipeline stages. Each of this rank's stages then gets TP, EP,
recomputation, compilation and FSDP, in that order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from ...checkpointing.index import local_blocks
from ..errors import RunError
from .blocks import Execution, wrap_forward
from .copying import copy_modules
from .experts import shard_experts
from .fsdp import apply_fsdp, reshards_blocks
from .mesh import Mesh
from .plan import ParallelPlan
from .stage import Stage


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class ShardedModel:
    """This rank's part of a model: its pipeline stages, with their parameters sharded.

    The constructor modifies `model`, so the caller must not use it afterwards. A tied weight is
    known by the first of its names, on every stage that has it.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: ParallelPlan,
        mesh: Mesh,
        execution: Execution,
        new_stage: Callable[[nn.Module, bool], Stage],
        has_base: bool = False,
    ) -> None:
        """`new_stage` is given a piece of the model, and whether that piece is the last.

        `has_base` says that the frozen parameters are kept elsewhere, and so need not be saved.
        """
        self.mesh, self.plan = mesh, plan
        layout = mesh.layout
        self._first_name = _first_names(model)
        self.size = sum(parameter.numel() for parameter in model.parameters())
        self.frozen_size = sum(p.numel() for p in model.parameters() if not p.requires_grad)
        self._base = _frozen(model) if has_base else set()
        model.to(execution.master_dtype)
        for weight in held_in_compute_dtype(model, plan) if has_base else ():
            weight.data = weight.data.to(execution.dtype)
        parts = [model] if layout.pp == 1 else _split(model, plan, layout.stages)
        self._holders = self._pipeline_ranks_by_weight(parts)
        self.stages = [
            self._shard(new_stage(parts[index], index == layout.stages - 1), execution)
            for index in layout.stages_on(mesh.pipeline_rank)
        ]
        self.parameters = {
            self._first_name[name]: parameter
            for stage in self.stages
            for name, parameter in stage.model.named_parameters()
        }
        self.fsdp_units = [m for s in self.stages for m in s.modules() if isinstance(m, FSDPModule)]

    def weights(self) -> dict[str, Tensor]:
        """Returns this rank's parameters and persistent buffers, by name, except for a base's."""
        return {
            self._first_name.get(name, name): tensor
            for stage in self.stages
            for name, tensor in stage.model.state_dict().items()
            if name not in self._base
        }

    @contextmanager
    def kept_gathered(self) -> Iterator[None]:
        """Inside, FSDP gathers each block's weights once, and not for every forward pass.

        The caller must reshard them afterwards.
        """
        blocks = [unit for unit in self.fsdp_units if not isinstance(unit, Stage)]
        blocks = blocks if reshards_blocks(self.mesh.layout) else []
        try:
            for unit in blocks:
                unit.set_reshard_after_forward(False, recurse=False)
            yield
        finally:
            for unit in blocks:
                unit.set_reshard_after_forward(True, recurse=False)

    @torch.no_grad()
    def zero(self) -> None:
        for stage in self.stages:
            for tensor in chain(stage.parameters(), stage.buffers()):
                local_shard(tensor).zero_()

    @torch.no_grad()
    def fill(self, initialize: Callable[[str, Tensor], Tensor], *, weights: bool) -> None:
        """Sets this rank's shard of each parameter and buffer from the value `initialize` gives.

        Only one whole tensor is held at a time. If `weights` is false, floating-point parameters
        are skipped.
        """
        buffers = (entry for stage in self.stages for entry in stage.model.named_buffers())
        parameters = (e for e in self.parameters.items() if weights or not e[1].is_floating_point())
        for name, tensor in chain(parameters, buffers):
            like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            # Always indexed, so that `initialize` may give something that reads only that part.
            part: tuple[slice, ...] = (slice(None),) * tensor.ndim
            if isinstance(tensor, DTensor):  # cut on the host, so only the shard goes to a GPU
                block = local_blocks({name: tensor})[name]
                spans = zip(block.offsets, block.sizes, strict=True)
                part = tuple(slice(start, start + size) for start, size in spans)
            if (value := initialize(name, like)[part]).numel():
                local_shard(tensor).copy_(value)

    def copies(self, name: str) -> int:
        """How many ranks hold each element of this parameter."""
        parameter, layout = self.parameters[name], self.mesh.layout
        count = layout.world_size // layout.pp * len(self._holders[name])
        if isinstance(parameter, DTensor):
            for size, placement in zip(
                parameter.device_mesh.shape, parameter.placements, strict=True
            ):
                count //= 1 if placement.is_replicate() else size
        return count

    @torch.no_grad()
    def equalise_unsplit_gradients(self) -> None:
        """Gives all TP ranks the first one's gradient for each weight that TP left whole.

        They each computed it, but some GPU kernels round differently from run to run, and the
        copies of the weight would drift apart. Every rank must call this.
        """
        if self.mesh.layout.tp == 1:
            return
        ranks = self.mesh.tensor_parallel
        for parameter in self.parameters.values():
            assert isinstance(parameter, DTensor) and ranks.mesh_dim_names
            is_split = ranks.mesh_dim_names[0] in (parameter.device_mesh.mesh_dim_names or ())
            if not is_split and parameter.grad is not None:
                dist.broadcast(local_shard(parameter.grad), group=ranks.get_group(), group_src=0)

    @torch.no_grad()
    def sum_tied_gradients(self) -> None:
        """Sums the gradients of each weight that is tied across pipeline stages.

        Every rank that holds such a weight must call this. They all add in the same order, so their
        copies of the weight stay exactly equal.
        """
        for name, ranks in self._holders.items():
            if len(ranks) == 1 or name not in self.parameters:
                continue
            if (gradient := self.parameters[name].grad) is None:
                continue
            mine, me, group = local_shard(gradient), self.mesh.pipeline_rank, self.mesh.pipeline
            parts = {rank: mine if rank == me else torch.empty_like(mine) for rank in ranks}
            exchange = [
                dist.P2POp(operation, tensor, group=group, group_peer=rank)
                for rank in ranks
                if rank != me
                for operation, tensor in ((dist.isend, mine), (dist.irecv, parts[rank]))
            ]
            for work in dist.batch_isend_irecv(exchange):
                work.wait()
            total, *others = parts.values()
            for other in others:
                total += other
            mine.copy_(total)

    def _pipeline_ranks_by_weight(self, parts: list[nn.Module]) -> dict[str, list[int]]:
        holders = defaultdict(list)
        for index, part in enumerate(parts):
            for name, _ in part.named_parameters():
                if name not in self._first_name:
                    raise RunError(f"the plan's keep_stage renamed a parameter to {name}")
                holders[self._first_name[name]].append(index % self.mesh.layout.pp)
        for name, ranks in holders.items():
            if len(set(ranks)) < len(ranks):
                raise RunError(f"{name} is shared by two stages on one rank; use virtual_stages: 1")
        return holders

    def _shard(self, stage: Stage, execution: Execution) -> Stage:
        model, mesh = stage.model, self.mesh
        on_meta = any(parameter.is_meta for parameter in model.parameters())
        ties = [(name, first) for name, first in _first_names(model).items() if name != first]
        if self.plan.tensor and mesh.layout.tp > 1:
            # Every rank already has the same weights, so none are sent (`src_data_rank=None`).
            styles, frozen = self.plan.tensor(model), _frozen(model)
            parallelize_module(model, mesh.tensor_parallel, styles, src_data_rank=None)
            if self.plan.after_tensor:
                self.plan.after_tensor(model)
            for name in frozen:  # some styles make every parameter trainable
                model.get_parameter(name).requires_grad_(False)
            _tie(model, ties)
        experts = list(self.plan.experts(model)) if self.plan.experts else []
        for module in experts if mesh.layout.ep > 1 else ():
            shard_experts(module, mesh)
        blocks = list(self.plan.blocks(model))
        for block in blocks:
            wrap_forward(block, execution)
        if mesh.world.size > 1:
            apply_fsdp(stage, blocks, experts, mesh, execution.dtype)
        if on_meta:
            model.to_empty(device=mesh.device.location)
            _tie(model, ties)
        else:
            model.to(mesh.device.location)
        return stage


def held_in_compute_dtype(model: nn.Module, plan: ParallelPlan) -> list[Tensor]:
    """Returns the weights of a base that need no fp32 copy, as every product rounds them anyway."""
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    for experts in plan.experts(model) if plan.experts else ():
        weights += [weight for weight in experts.parameters() if weight.ndim == 3]
    return [weight for weight in weights if not weight.requires_grad]


def _frozen(model: nn.Module) -> set[str]:
    named = model.named_parameters(remove_duplicate=False)
    return {name for name, parameter in named if not parameter.requires_grad}


def _split(model: nn.Module, plan: ParallelPlan, stages: int) -> list[nn.Module]:
    assert plan.keep_stage is not None
    parts = [copy_modules(model) for _ in range(stages)]
    for stage, part in enumerate(parts):
        plan.keep_stage(part, stage, stages)
    return parts


def _first_names(model: nn.Module) -> dict[str, str]:
    """Maps each parameter name to that parameter's first name, which differs only if it is tied."""
    first = {id(p): name for name, p in model.named_parameters()}
    return {name: first[id(p)] for name, p in model.named_parameters(remove_duplicate=False)}


def _tie(model: nn.Module, ties: list[tuple[str, str]]) -> None:
    """Ties weights together again, because `parallelize_module` and `to_empty` both untie them."""
    for name, source in ties:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(source))
