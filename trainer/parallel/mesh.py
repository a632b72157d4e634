"""The process groups of a layout, and this rank's place in them."""

from importlib import import_module

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .layout import Layout
from .world import World


class Mesh:
    """With `rehearsal`, collectives use their real memory and return at once without any data."""

    def __init__(self, world: World, layout: Layout, *, rehearsal: bool = False) -> None:
        self.world, self.layout, self.device = world, layout, world.device
        self.pipeline_rank, within_stage = divmod(world.rank, layout.replicas * layout.tp)
        self.replica, self.tp_rank = divmod(within_stage, layout.tp)
        self._ranks = torch.arange(world.size).view(layout.pp, layout.dp_replicate, -1, layout.tp)
        # DTensor caches by mesh, and tells meshes apart by their names but not by their groups.
        prefix = "rehearsal_" if rehearsal else ""
        self._names = tuple(prefix + name for name in ("pp", "replicate", "shard", "tp"))
        # A CPU group of the ranks that work on the same samples.
        self.replica_host: dist.ProcessGroup | None = None
        if world.size == 1:
            return
        if rehearsal:
            import_module("torch.testing._internal.distributed.fake_pg")  # registers the backend
        groups = [
            self._group_among(self._ranks.movedim(axis, -1), "fake" if rehearsal else None)
            for axis in range(self._ranks.ndim)
        ]
        self.pipeline = groups[0]
        if layout.replicas < world.size and not rehearsal:
            self.replica_host = self._group_among(
                self._ranks.permute(1, 2, 0, 3).flatten(2), "gloo"
            )
        self._devices = DeviceMesh.from_group(
            groups, self.device.location.type, self._ranks, mesh_dim_names=self._names
        )

    @property
    def tensor_parallel(self) -> DeviceMesh:
        return self._devices[self._names[3]]

    @property
    def data_parallel(self) -> DeviceMesh:
        return self._devices[self._names[1:3] if self.layout.dp_replicate > 1 else self._names[2]]

    @property
    def leads_replica(self) -> bool:
        return self.pipeline_rank == 0 and self.tp_rank == 0

    def _group_among(self, ranks: torch.Tensor, backend: str | None) -> dist.ProcessGroup:
        # Made here, not by DeviceMesh, whose groups do not take the run's timeout.
        rows = ranks.flatten(0, -2).tolist()
        group: dist.ProcessGroup
        group, _ = dist.new_subgroups_by_enumeration(rows, self.world.timeout, backend)
        return group
