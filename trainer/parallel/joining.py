"""Connects this process to the job's other ranks."""

import atexit
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from .. import devices
from ..errors import RunError
from .launcher import end_with_torchrun
from .open_files import raise_limit
from .world import World


@contextmanager
def join(timeout: timedelta) -> Iterator[World]:
    """Yields the job's `World`. Every rank must enter this.

    It uses the default process group if the caller has made one. Otherwise a job of several ranks
    makes one from torchrun's environment variables.
    """
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if not end_with_torchrun() and size > 1:
        raise RunError("torchrun has gone while this rank was starting; run it again")
    device = devices.of_this_rank()
    if size > 1:
        raise_limit(size)
    ours = not dist.is_initialized() and size > 1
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
    if size == 1:
        yield World(device, timeout)
        return
    host = dist.new_group(backend="gloo", timeout=timeout)
    yield World(device, timeout, dist.get_rank(), size, host)
    dist.barrier(host)
    # A failure skips this: destroying the group can block on the peers, whereas exiting frees them.
    if ours:
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _name_this_attempt(store: Store, rank: int, size: int, timeout: timedelta) -> str:
    """Returns a prefix for store keys that is new at each restart, and the same on all ranks.

    torchrun's store outlives its workers, so without a new prefix a restarted worker would connect
    to dead ones. torchrun's restart count cannot be the prefix, because each node counts only the
    failures that it saw itself.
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
