"""The process groups of a layout, and this rank's place in them."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..torch_internals import fake_backend
from .layout import Layout
from .world import World


class Mesh:
    """The process groups for each axis of a layout: PP, DP replicate, DP shard and TP.

    A `rehearsal` mesh is for a trial run that tests whether a micro-batch fits in memory. Its
    collectives use their real memory, but return at once and move no data.
    """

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
        backend = fake_backend() if rehearsal else None
        groups = [
            self._group_among(self._ranks.movedim(axis, -1), backend)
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
        if not rehearsal:
            self._connect(groups)

    @property
    def tensor_parallel(self) -> DeviceMesh:
        return self._devices[self._names[3]]

    @property
    def data_parallel(self) -> DeviceMesh:
        return self._devices[self._names[1:3] if self.layout.dp_replicate > 1 else self._names[2]]

    @property
    def leads_replica(self) -> bool:
        return self.pipeline_rank == 0 and self.tp_rank == 0

    def from_last_stage(self, values: torch.Tensor) -> torch.Tensor:
        """Gives all ranks of this replica the host tensor that its last stage has on TP rank 0."""
        if self.replica_host:
            source = (self.layout.pp - 1) * self.layout.tp
            dist.broadcast(values, group=self.replica_host, group_src=source)
        return values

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
