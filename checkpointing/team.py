"""Work that succeeds on every rank or fails on every rank, with one message."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch.distributed as dist

from .errors import CheckpointError

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    group: dist.ProcessGroup | None  # None: one process
    failure: str  # how the message of any failure begins

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def each(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank, and gives every rank all the results."""
        result = problem = cause = None
        try:
            result = work()
        except Exception as error:  # whatever it is, the other ranks are waiting to hear
            named = not isinstance(error, CheckpointError | OSError)
            problem, cause = f"{type(error).__name__}: {error}" if named else str(error), error
        results, problems = zip(*self._gather((result, problem)), strict=True)
        for rank, problem in enumerate(problems):
            if problem is not None:
                where = f" (on rank {rank})" if len(set(problems)) > 1 else ""
                raise CheckpointError(f"{self.failure}: {problem}{where}") from cause
        return list(results)

    def first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank the result."""
        return cast(T, self.each(work if self.rank == 0 else lambda: None)[0])

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.group is not None:
            try:
                dist.all_gather_object(values, value, group=self.group)
            except RuntimeError as error:
                raise CheckpointError(f"{self.failure}: another rank died or is stuck") from error
        return values
