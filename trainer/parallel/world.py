"""Lets the job's ranks share values and errors with each other, mostly over a CPU (gloo) group."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ..devices import Device
from ..errors import USER_ERRORS, RunError, describe
from .exchange import Exchange
from .heartbeat import heartbeat

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """All the ranks of a job, as seen from this one. Every rank must call each method together.

    A job of one process has no process groups, and its methods communicate nothing.
    """

    device: Device
    timeout: timedelta
    rank: int = 0
    size: int = 1
    host: dist.ProcessGroup | None = None  # gloo, so that agreeing never waits for a device

    @cached_property
    def exchange(self) -> Exchange:
        return Exchange(self.host)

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

    def first_then_others(self, activity: str, function: Callable[[], T]) -> T:
        """Runs slow work on rank 0, then on the others, which may find it done in a shared cache.

        If rank 0 fails, every rank raises its error, instead of spending as long to hit it again.
        """
        outcome: list[Any] = [None]
        with self.together(activity):
            try:
                result = function() if self.rank == 0 else None
            except USER_ERRORS as error:
                outcome[0] = error
        if self.host:
            dist.broadcast_object_list(outcome, group=self.host, group_src=0)
        if outcome[0]:
            raise outcome[0]
        with self.together(activity):
            result = function() if self.rank else result
        return cast(T, result)

    def highest(self, value: int) -> int:
        return int(self.exchange.post(torch.tensor([value]))())

    def sum_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def sum_on_first(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Sums a device tensor over the ranks. Rank 0 gets the sum on the CPU; others get None."""
        if self.size > 1:
            dist.reduce(tensor, dst=0)
        return tensor.cpu() if self.rank == 0 else None

    def agree(self, what: str, mine: Mapping[str, Any]) -> None:
        """Checks that `mine` has the same entries, in the same order, on every rank.

        If it does not, every rank raises the same error, which says what differs.
        """
        listed = list(mine.items())
        digest = int.from_bytes(hashlib.blake2b(repr(listed).encode(), digest_size=7).digest())
        highest, lowest_negated = self.exchange.post(torch.tensor([digest, -digest]))()
        if highest == -lowest_negated:
            return
        everyone = self.gather(listed)  # only to say what differs
        common = set.intersection(*map(set, everyone))
        views = []
        for entries in everyone:
            odd = [entry for entry in entries if entry not in common]
            shown = ", ".join(f"{name} ({value})" for name, value in (odd or entries)[:8])
            views.append(f"{len(entries)}{', among them' if odd else ':'} {shown or 'none'}")
        raise RunError(f"ranks disagree on {what}:\n{_by_rank(dict(enumerate(views)))}")

    @contextmanager
    def together(self, slow_activity: str | None = None) -> Iterator[None]:
        """Raises on every rank if the `with` block raises a user error or OSError on any rank.

        The block must run no collectives. If it may outlast the timeout, pass `slow_activity`, a
        phrase for messages that says what the ranks are doing. They then wait past the timeout.
        """
        failure, waiting = None, ExitStack()
        if self.host and slow_activity:
            waiting.enter_context(heartbeat(self.host, self.timeout, slow_activity))
        with waiting:
            try:
                yield
            except USER_ERRORS as error:
                failure = error
            except OSError as error:
                failure = RunError(describe(error))
                failure.__cause__ = error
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
