"""Raises the limit on open files, which is often only 1,024, to make room for a job's sockets."""

import resource

from ..errors import RunError

# The job has two gloo groups of all ranks: `World.host`, and one for background saves.
HOST_GROUPS = 2
# The minimum for everything else: Python's and torch's files, the run's, and the store's socket.
FOR_OTHER_FILES = 64
# A margin that also covers NCCL's sockets and shared memory, compile workers and users' loaders.
SPARE_FILES = 4096


def sockets_needed(ranks: int) -> int:
    """Returns how many file descriptors the job's gloo groups need on each rank.

    Each group keeps a socket to every other rank, and four descriptors of its own.
    """
    return HOST_GROUPS * (ranks + 3)


def raise_limit(ranks: int) -> None:
    """Raises this process's soft limit, as far as its hard limit lets it."""
    soft, hard = (
        float("inf") if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    sockets = sockets_needed(ranks)
    if hard < sockets + FOR_OTHER_FILES:
        raise RunError(
            f"each of {ranks} ranks needs at least {sockets + FOR_OTHER_FILES:,} open files, but "
            f"the hard limit here is {hard:,}. Raise it (`ulimit -Hn`, or `--ulimit nofile` for a "
            f"container) to {sockets + SPARE_FILES:,}"
        )
    if soft < (wanted := min(hard, sockets + SPARE_FILES)):
        unchanged = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (int(wanted), unchanged))
