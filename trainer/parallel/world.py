"""The job's processes: joining them, and getting them to agree over a CPU group."""

import atexit
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from .. import devices
from ..devices import Device
from ..errors import USER_ERRORS, RunError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """One process has no groups, and every method is then trivial."""

    device: Device
    timeout: timedelta
    rank: int = 0
    size: int = 1
    host: dist.ProcessGroup | None = None  # gloo, so that agreeing never waits for a device

    def new_host_group(self) -> dist.ProcessGroup | None:
        return dist.new_group(backend="gloo", timeout=self.timeout) if self.size > 1 else None

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.host:
            dist.all_gather_object(values, value, group=self.host)
        return values

    def from_first(self, function: Callable[[], T]) -> T:
        """Runs `function` on rank 0, and gives every rank its result or its error."""
        result: list[Any] = [None]
        with self.together():
            if self.rank == 0:
                result[0] = function()
        if self.host:
            dist.broadcast_object_list(result, group=self.host, group_src=0)
        return cast(T, result[0])

    def highest(self, value: int) -> int:
        if not self.host:
            return value
        tensor = torch.tensor([value])
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.host)
        return int(tensor)

    def sum_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def agree(self, what: str, mine: Mapping[str, Any]) -> None:
        """Raises the same error on every rank unless all have the same entries, in one order."""
        everyone = self.gather(list(mine.items()))
        if all(entries == everyone[0] for entries in everyone):
            return
        common = set.intersection(*map(set, everyone))
        views = []
        for entries in everyone:
            odd = [entry for entry in entries if entry not in common]
            shown = ", ".join(f"{name} ({value})" for name, value in (odd or entries)[:8])
            views.append(f"{len(entries)}{', among them' if odd else ':'} {shown or 'none'}")
        raise RunError(f"ranks disagree on {what}:\n{_by_rank(dict(enumerate(views)))}")

    @contextmanager
    def together(self) -> Iterator[None]:
        """A user's error on any rank inside this block is raised on all. No collectives inside."""
        failure = None
        try:
            yield
        except USER_ERRORS as error:
            failure = error
        except OSError as error:
            failure = RunError(str(error))
        everyone = self.gather(str(failure) if failure else None)
        if failure and len(set(everyone)) == 1:
            raise failure
        if messages := {rank: message for rank, message in enumerate(everyone) if message}:
            raise RunError(_by_rank(messages)) from failure


def _by_rank(texts: Mapping[int, str]) -> str:
    ranks = defaultdict(list)
    for rank, text in texts.items():
        ranks[text].append(str(rank))
    return "\n".join(f"rank {', '.join(holders)}: {text}" for text, holders in ranks.items())


@contextmanager
def join(timeout: timedelta) -> Iterator[World]:
    """The world that torchrun describes, or the process group that the caller already made."""
    device = devices.of_this_rank()
    ours = not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if ours:
        store, rank, size = next(rendezvous("env://", timeout=timeout))
        store.set_timeout(timeout)
        dist.init_process_group(
            device.collective_backend,
            store=PrefixStore(_name_this_attempt(store, rank, size, timeout), store),
            rank=rank,
            world_size=size,
            timeout=timeout,
        )
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield World(device, timeout)
        return
    host = dist.new_group(backend="gloo", timeout=timeout)
    yield World(device, timeout, dist.get_rank(), dist.get_world_size(), host)
    dist.barrier(host)
    # Never after a failure: it can block on the peers, whereas exiting frees them.
    if ours:
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _name_this_attempt(store: Store, rank: int, size: int, timeout: timedelta) -> str:
    """A key prefix that is new at each restart, and the same on all ranks.

    torchrun's store outlives its workers, so a restart would otherwise connect to dead ones. Its
    restart count will not do, because each node counts only the failures that it saw itself.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"heldout/waiting/{rank}", name)
        attempt = store.get(f"heldout/answer/{name}").decode()
        store.add(f"heldout/joined/{attempt}", 1)
        return attempt
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add(f"heldout/joined/{name}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RunError(f"not all of the {size} ranks started within {timeout}")
        for other in range(1, size):  # a dead worker's name gets an answer too, which nobody reads
            store.set(f"heldout/answer/{store.get(f'heldout/waiting/{other}').decode()}", name)
        time.sleep(0.01)
    return name
