"""Runs work on a group of ranks so that a failure on one rank is raised on all of them.

A rank that raised alone would leave the others waiting in their next collective. So errors are
caught and exchanged, and every rank raises a `CheckpointError` with the same message.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar, cast

import torch.distributed as dist

from .errors import CheckpointError, describe_os_error

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class RankGroup:
    """The ranks that save or load together. All of them must call each method together."""

    group: dist.ProcessGroup | None  # None for a single process
    failure: str  # how the message of any failure begins

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def each(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank, and gives every rank all the results."""
        result, problem, cause = _attempt(work)
        outcomes = [(result, problem)] * self.size
        if self.group is not None:
            with self._exchange():
                dist.all_gather_object(outcomes, (result, problem), group=self.group)
        results, problems = zip(*outcomes, strict=True)
        for rank, problem in enumerate(problems):
            if problem is not None:
                where = f" (on rank {rank})" if len(set(problems)) > 1 else ""
                raise CheckpointError(f"{self.failure}: {problem}{where}") from cause
        return list(results)

    def first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank the result."""
        result: list[T | None] = [None]

        def run() -> None:
            if self.rank == 0:
                result[0] = work()

        # The result is sent separately, as an all-gather pads all messages to the longest.
        self.each(run)
        if self.group is not None:
            with self._exchange():
                dist.broadcast_object_list(result, group=self.group, group_src=0)
        return cast(T, result[0])

    def ask_first(self, question: T, answer: Callable[[list[T]], list[R]]) -> R:
        """Sends each rank's `question` to rank 0, and returns rank 0's reply to this rank.

        Rank 0 calls `answer` with all the questions, to get one reply for each rank. An error names
        no rank, since any rank's question may be at fault.
        """
        questions = [question] * self.size
        if self.group is not None:
            with self._exchange():
                inbox = questions if self.rank == 0 else None
                dist.gather_object(question, inbox, group=self.group, group_dst=0)
        replies, problem, cause = _attempt(lambda: answer(questions) if self.rank == 0 else None)
        outbox = [(replies[rank] if replies else None, problem) for rank in range(self.size)]
        mine = outbox[:1]
        if self.group is not None:
            with self._exchange():
                dist.scatter_object_list(mine, outbox, group=self.group, group_src=0)
        reply, problem = mine[0]
        if problem is not None:
            raise CheckpointError(f"{self.failure}: {problem}") from cause
        return cast(R, reply)

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise CheckpointError(f"{self.failure}: another rank died or is stuck") from error


def _attempt(work: Callable[[], T]) -> tuple[T | None, str | None, Exception | None]:
    """Runs `work`. Returns (result, None, None), or (None, a message for all ranks, the error)."""
    try:
        return work(), None, None
    except OSError as error:
        return None, describe_os_error(error), error
    except Exception as error:  # whatever it is, the other ranks are waiting to hear
        named = not isinstance(error, CheckpointError)
        return None, f"{type(error).__name__}: {error}" if named else str(error), error
