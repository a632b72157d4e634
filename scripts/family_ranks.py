"""Gloo ranks that stay alive from one call to the next, and are replaced if a call goes wrong.

Starting ranks and warming torch's caches takes longer than checking a tiny model does, so
`families.py` gives the same ranks one family after another.
"""

import logging
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from heldout.trainer.errors import RunError

CONTEXT = multiprocessing.get_context("forkserver")


class Failure(Exception):
    """A call gave no result. Its `verdict` is "refused", "crashed" or "hung"."""

    def __init__(self, verdict: str, detail: str, trace: str = "") -> None:
        super().__init__(verdict, detail, trace)
        self.verdict, self.detail, self.trace = verdict, detail, trace


class Ranks:
    def __init__(self, size: int, deadline: float = 60) -> None:
        self.size, self.deadline = size, deadline
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []

    def call(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Returns each rank's result. It is a refusal only if every rank raises a `RunError`."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args))
        try:
            answers = self._answers()
        except BaseException:
            self.close()
            raise
        if refusals := [answer for answer in answers if isinstance(answer, Failure)]:
            if len(refusals) < self.size:
                self.close()
                raise Failure("crashed", f"only some ranks refused: {refusals[0].detail}")
            raise refusals[0]
        return answers

    def close(self) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._pipes, self._processes = [], []

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            arguments = theirs, rank, self.size, self._folder.name
            process = CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        self._answers(extra_seconds=120)  # a first start imports torch

    def _answers(self, extra_seconds: float = 0) -> list[Any]:
        end, answers = time.monotonic() + self.deadline + extra_seconds, {}
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            if not wait(waiting, max(0, end - time.monotonic())):
                raise Failure("hung", f"{len(waiting)} rank(s) still ran after {self.deadline:g} s")
            for pipe in filter(Connection.poll, waiting):
                try:
                    answer = answers[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    raise Failure("crashed", f"rank {self._pipes.index(pipe)} died") from None
                if isinstance(answer, Failure) and answer.verdict == "crashed":
                    raise answer  # the other ranks may be waiting for this one
        return [answers[pipe] for pipe in self._pipes]


def _serve(pipe: Connection, rank: int, size: int, folder: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    if size > 1:
        dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=size)
    pipe.send(None)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send(function(*args))
        except RunError as error:
            pipe.send(Failure("refused", _one_line(error)))
        except Exception as error:
            detail = f"{type(error).__name__}: {_one_line(error)}"
            pipe.send(Failure("crashed", detail, traceback.format_exc()))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
