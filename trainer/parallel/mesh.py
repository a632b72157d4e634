"""The process groups of a layout, and this rank's place in them."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..torch_internals import fake_backend
from .layout import Layout
from .world import World


class Mesh:
    """The process groups for each axis of a layout.

    | Axis | Its ranks |
    |---|---|
    | `pp` | hold different layers |
    | `replicate` | hold copies of the same shards, and sum their gradients |
    | `shard` | hold different shards of each weight, by FSDP |
    | `tp` | hold different slices of each layer, and run the same tokens |
    | `cp` | are neighbours on `shard` that run different parts of the same rows |
    | `ep` | are neighbours on `shard` that hold different experts |
    | `expert_shard` | are those on `shard` that have the same experts, and shard them by FSDP |

    A `rehearsal` mesh is for a trial run that tests whether a micro-batch fits in memory. Its
    collectives use their real memory, but return at once and move no data.
    """

    def __init__(self, world: World, layout: Layout, *, rehearsal: bool = False) -> None:
        self.world, self.layout, self.device = world, layout, world.device
        self.rehearsal = rehearsal
        self.pipeline_rank, within_stage = divmod(world.rank, world.size // layout.pp)
        self.replica, within_replica = divmod(within_stage, layout.cp * layout.tp)
        self.cp_rank, self.tp_rank = divmod(within_replica, layout.tp)
        # DTensor caches by mesh, and tells meshes apart by their names but not by their groups.
        self._prefix = "rehearsal_" if rehearsal else ""
        self.context: dist.ProcessGroup | None = None  # of the `cp` axis, if rows are split
        # A CPU group of the ranks that work on the same samples.
        self.replica_host: dist.ProcessGroup | None = None
        if world.size == 1:
            return
        self._groups: dict[str, dist.ProcessGroup] = {}
        outer = {"pp": layout.pp, "replicate": layout.dp_replicate}
        self._dense = self._device_mesh(**outer, shard=layout.dp_shard, tp=layout.tp)
        self.pipeline = self._groups["pp"]
        by_replica = torch.arange(world.size).view(layout.pp, -1, layout.cp, layout.tp)
        if layout.cp > 1:
            self.context = self._group("cp", by_replica.movedim(2, -1))
        if layout.ep > 1:
            rest = layout.dp_shard // layout.ep
            self._sparse = self._device_mesh(**outer, expert_shard=rest, ep=layout.ep, tp=layout.tp)
        if rehearsal:
            return
        if layout.replicas < world.size:
            self.replica_host = self._group_among(by_replica.transpose(0, 1).flatten(1), "gloo")
        self._connect(list(self._groups.values()))

    @property
    def tensor_parallel(self) -> DeviceMesh:
        return self._dense[f"{self._prefix}tp"]

    @property
    def data_parallel(self) -> DeviceMesh:
        return self._for_fsdp(self._dense, "shard")

    @property
    def expert_parallel(self) -> DeviceMesh:
        return self._sparse[f"{self._prefix}ep"]

    @property
    def expert_data_parallel(self) -> DeviceMesh:
        return self._for_fsdp(self._sparse, "expert_shard")

    @property
    def leads_replica(self) -> bool:
        return self.pipeline_rank == self.cp_rank == self.tp_rank == 0

    def from_last_stage(self, values: torch.Tensor) -> torch.Tensor:
        """Gives all ranks of this replica the host tensor that its last stage's first rank has."""
        if self.replica_host:
            source = (self.layout.pp - 1) * self.layout.cp * self.layout.tp
            dist.broadcast(values, group=self.replica_host, group_src=source)
        return values

    def _for_fsdp(self, devices: DeviceMesh, shard: str) -> DeviceMesh:
        axes = ("replicate", shard) if self.layout.dp_replicate > 1 else (shard,)
        return devices[tuple(self._prefix + axis for axis in axes)]

    def _device_mesh(self, **sizes: int) -> DeviceMesh:
        ranks = torch.arange(self.world.size).view(*sizes.values())
        groups = [self._group(name, ranks.movedim(axis, -1)) for axis, name in enumerate(sizes)]
        names = tuple(self._prefix + name for name in sizes)
        return DeviceMesh.from_group(groups, self.device.location.type, ranks, mesh_dim_names=names)

    def _group(self, axis: str, ranks: torch.Tensor) -> dist.ProcessGroup:
        if axis not in self._groups:
            backend = fake_backend() if self.rehearsal else None
            self._groups[axis] = self._group_among(ranks, backend)
        return self._groups[axis]

    def _connect(self, groups: list[dist.ProcessGroup]) -> None:
        """Uses each process group once, in each way that a run will, to make NCCL allocate.

        NCCL makes a communicator at its first use, outside torch's allocator. Doing that here
        claims the memory before the search for a micro-batch size can count it as free.
        """
        mine, theirs = torch.zeros(2, 1, device=self.device.location)
        for group in (None, *(group for group in groups if group.size() > 1)):
            dist.all_reduce(mine, group=group)
        # The last pipeline rank also meets the first, for virtual stages and tied embeddings.
        ranks, me, pipeline = self.layout.pp, self.pipeline_rank, self.pipeline
        for sender in range(ranks if ranks > 1 else 0):
            receiver = (sender + 1) % ranks
            if me not in (sender, receiver):
                continue
            peer = sender + receiver - me
            # One send has a communicator for its pair of ranks; batched sends use the group's.
            for source in (sender, receiver):
                if me == source:
                    dist.send(mine, group=pipeline, group_dst=peer)
                else:
                    dist.recv(theirs, group=pipeline, group_src=peer)
            both_ways = [
                dist.P2POp(operation, tensor, group=pipeline, group_peer=peer)
                for operation, tensor in ((dist.isend, mine), (dist.irecv, theirs))
            ]
            for work in dist.batch_isend_irecv(both_ways):
                work.wait()
        self.device.synchronize()

    def _group_among(self, ranks: torch.Tensor, backend: str | None) -> dist.ProcessGroup:
        # Made here, not by DeviceMesh, whose groups do not take the run's timeout.
        rows = ranks.flatten(0, -2).tolist()
        group: dist.ProcessGroup
        group, _ = dist.new_subgroups_by_enumeration(rows, self.world.timeout, backend)
        return group
