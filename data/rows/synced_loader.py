"""Keeps a user's own loader in step across replicas that have different amounts of data.

All ranks must run the same number of steps, or a collective operation would hang. But a user's
loader may run out on one replica before the others, and need not have a length. So each replica
reads ahead and tells the others how many rows it holds. From those counts, every rank works out the
same division of the next global batch, and sees the end of the data at the same step.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, starmap, zip_longest
from typing import Any

import torch
import torch.distributed as dist

from ..errors import DataError
from .batch import Batch, LocalBatch
from .extras import ExtraPiece, Extras
from .row import NO_TARGET

_FAILED = 2**62  # sent in place of a replica's row count when its loader gave a bad batch


@dataclass(frozen=True)
class Replicas:
    """Says which replica this rank belongs to, and how to communicate with the other ranks."""

    index: int = 0
    count: int = 1
    reads: bool = True  # only one rank of a replica reads, so that all its ranks get the same rows
    world_group: dist.ProcessGroup | None = None  # the CPU group of all ranks
    replica_group: dist.ProcessGroup | None = None  # the CPU group of this replica's ranks
    # Takes this rank's counts. Returns a function that gives their elementwise maximum over ranks.
    post: Callable[[torch.Tensor], Callable[[], torch.Tensor]] = lambda counts: lambda: counts


def deal(available: list[int], wanted: int, most: int) -> list[int]:
    """Returns how many rows each replica contributes towards a total of `wanted`.

    The replicas give one row each in turn, up to `most` rows each or as many as are `available`.
    """
    sizes = [0] * len(available)
    for turn in range(most):
        for replica, rows in enumerate(available):
            if wanted and rows > turn:
                sizes[replica] += 1
                wanted -= 1
    return sizes


class SyncedLoader:
    """Regroups a loader's batches into local batches. All ranks must call each method together.

    Each replica reads one local batch ahead and posts its row count, which shows whether it has run
    out. The counts travel in the same message as the other values that ranks exchange in that step.
    Rows that were read ahead but not yet used are part of the saved state.

    A *pass* here is one iteration over the loader, from its start to its end.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        label: str,
        replicas: Replicas,
        local_batch_size: int,
        seq_len: int,
        vocab_size: int | None = None,
        to_batch: Callable[[Any], Batch] = Batch.of,
    ) -> None:
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise DataError(f"{label}: a loader must be iterable; got {type(loader).__name__}")
        self._loader, self._label, self._replicas = loader, label, replicas
        self._local_batch_size, self._seq_len, self._vocab_size = (
            local_batch_size,
            seq_len,
            vocab_size,
        )
        self._to_batch = to_batch
        self._iterator: Iterator[Any] | None = None
        self._buffer: deque[Batch] = deque()
        self._pending_counts: Callable[[], torch.Tensor] | None = None
        self._seed = self._epoch = self._to_skip = 0
        self._rng: torch.Tensor | None = None  # torch's generator, as the loader last left it
        self._restored: dict[str, Any] = {}  # the loaded state, kept until the loader is iterated
        self._ended = False
        self._problem: str | None = None
        self.passes = 0
        self.taken = [0] * replicas.count  # rows taken from each replica so far in this pass

    @property
    def single_pass(self) -> bool:
        return isinstance(self._loader, Iterator)

    def start_pass(self, seed: int, epoch: int = 0) -> None:
        """Restarts the loader from its beginning.

        So that the loader can shuffle, `seed` seeds torch's RNG and `epoch` goes to any
        `set_epoch`.
        """
        self._wait_for_counts()
        self._epoch, self._rng = epoch, None
        self._iterator, self._pending_counts, self._ended, self._to_skip = None, None, False, 0
        self._buffer.clear()
        self._seed, self.passes, self.taken = seed, self.passes + 1, [0] * len(self.taken)

    def take(self, wanted: int, limits: list[int] | None = None) -> LocalBatch | None:
        """Returns this replica's part of the next global batch, which has up to `wanted` rows.

        Returns None once every replica has run out. `limits` gives, for each replica, a number of
        rows at which its pass ends early.
        """
        if self._pending_counts is None:
            self._read_ahead()
        available = self._wait_for_counts()
        if limits is not None:
            left = (limit - taken for limit, taken in zip(limits, self.taken, strict=True))
            available = list(map(min, available, left))
        sizes = deal(available, wanted, self._local_batch_size)
        if not any(sizes):
            return None
        self.taken = [taken + size for taken, size in zip(self.taken, sizes, strict=True)]
        batch = [self._pop(sizes[self._replicas.index]) if self._replicas.reads else None]
        if self._replicas.replica_group:
            dist.broadcast_object_list(batch, group=self._replicas.replica_group, group_src=0)
        self._read_ahead()
        assert batch[0] is not None
        return LocalBatch(batch[0], sizes)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"seed": self._seed, "epoch": self._epoch}
        state |= {"passes": self.passes, "taken": self.taken}
        if self._restored:
            state["loader"] = self._restored["loader"]
        elif self._iterator is not None and hasattr(self._loader, "state_dict"):
            state["loader"] = copy.deepcopy(self._loader.state_dict())
        if "loader" in state:
            state["buffer"] = [batch.tensors for batch in self._buffer]
            if any(batch.extras for batch in self._buffer):
                state["extras"] = [list(map(tuple, b.extras.pieces)) for b in self._buffer]
            state["ended"], state["rng"] = self._ended, self._rng
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self.passes, self.taken = state["seed"], state["passes"], state["taken"]
        self._epoch = state["epoch"]
        if "loader" not in state or not hasattr(self._loader, "load_state_dict"):
            self._to_skip = self.taken[self._replicas.index]  # replayed from the pass's start
            return
        self._loader.load_state_dict(copy.deepcopy(state["loader"]))
        for tensors, pieces in zip_longest(state["buffer"], state.get("extras", ()), fillvalue=()):
            extras = Extras(tuple(starmap(ExtraPiece, pieces)))
            self._buffer.append(replace(Batch(*tensors), extras=extras))
        self._ended, self._rng, self._restored = state["ended"], state["rng"], state

    def _wait_for_counts(self) -> list[int]:
        """Waits for the posted counts, and returns how many rows each replica has read ahead.

        If any replica read a bad batch, every rank raises the error.
        """
        if self._pending_counts is None:
            return []
        counts = self._pending_counts()
        if (counts == _FAILED).any():
            problems = [self._problem]
            if group := self._replicas.world_group:
                problems *= group.size()
                dist.all_gather_object(problems, self._problem, group=group)
            raise DataError(f"{self._label}: {next(filter(None, problems))}")
        return counts.tolist()

    def _read_ahead(self) -> None:
        counts = torch.zeros(self._replicas.count, dtype=torch.int64)
        if self._replicas.reads:
            try:
                with torch.random.fork_rng([]):
                    self._fill()
                counts[self._replicas.index] = sum(map(len, self._buffer))
            except DataError as error:
                counts[self._replicas.index], self._problem = _FAILED, str(error)
        self._pending_counts = self._replicas.post(counts)

    def _fill(self) -> None:
        if self._ended:
            return
        if self._iterator is None:
            self._iterator = self._iterate()
        if self._rng is not None:
            torch.set_rng_state(self._rng)
        while sum(map(len, self._buffer)) < self._local_batch_size:
            try:
                batch = self._to_batch(next(self._iterator))
            except StopIteration:
                self._ended = True
                break
            self._check(batch)
            skipped = min(self._to_skip, len(batch))
            self._to_skip -= skipped
            if skipped < len(batch):
                self._buffer.append(batch[skipped:].map(torch.clone))  # loaders may reuse tensors
        self._rng = torch.get_rng_state()

    def _iterate(self) -> Iterator[Any]:
        torch.default_generator.manual_seed(self._seed)
        for part in (self._loader, getattr(self._loader, "sampler", None)):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(self._epoch)
        restored, self._restored = self._restored, {}
        # After a restore at the end of a pass, some loaders start the next pass, while others
        # first give one empty iteration. If this iteration is empty, start another.
        if restored and restored["ended"]:
            iterator = iter(self._loader)
            if first := list(islice(iterator, 1)):
                return chain(first, iterator)
        return iter(self._loader)

    def _check(self, batch: Batch) -> None:
        if batch.width > self._seq_len:
            raise DataError(
                f"a batch is {batch.width} tokens wide; "
                f"raise data.seq_len, which is {self._seq_len}"
            )
        # The chunked loss would silently score a target that is outside the vocabulary.
        ids = torch.cat([batch.inputs.flatten(), batch.targets[batch.targets != NO_TARGET]])
        if (ids < 0).any():
            raise DataError(f"a batch has the id {int(ids.min())}; mask a target with {NO_TARGET}")
        if self._vocab_size and (ids >= self._vocab_size).any():
            raise DataError(
                f"a batch has the id {int(ids.max())}, but the model's ids end at "
                f"{self._vocab_size - 1}"
            )

    def _pop(self, rows: int) -> Batch:
        parts = [Batch.empty(1)]
        while rows:
            batch = self._buffer.popleft()
            parts.append(batch[:rows])
            if len(batch) > rows:
                self._buffer.appendleft(batch[rows:])
            rows -= len(parts[-1])
        return Batch.concatenate(parts)
