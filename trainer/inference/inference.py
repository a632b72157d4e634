"""Answers requests on the engine's own model, under any layout.

The requests are divided among the replicas, which then run forward passes in step, because FSDP
needs every rank in each of them. A replica that has finished runs filler until all have. A pass
holds at most as many tokens as a validation micro-batch, and so does the KV cache, if it fits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..engine.backoff import Backoff
from ..engine.engine import Engine
from .generation import GenerationWork, most_cached_tokens
from .likelihoods import LikelihoodWork
from .logits import read_logits
from .packing import RowPacker
from .requests import Continuation, Decode, Likelihood, Prompt

Progress = Callable[[int, int], None]  # is given how many requests are answered, and of how many

_SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ReplicaWork(Protocol):
    @property
    def done(self) -> int:
        """How many requests this replica has answered."""

    @property
    def finished(self) -> bool: ...

    def step(self, budget: int) -> None:
        """Runs one forward pass of at most `budget` tokens. If it fails, it can be run again."""


class Inference:
    """Gives the likelihoods of continuations, and generates answers to prompts.

    Every rank must call each method with the same requests, and gets all results in their order. If
    `interrupted`, which must agree on all ranks, says to stop, every rank gets None.
    """

    def __init__(self, engine: Engine, backoff: Backoff, interrupted: Callable[[], bool]) -> None:
        self._engine, self._backoff, self._interrupted = engine, backoff, interrupted

    def likelihoods(
        self, continuations: Sequence[Continuation], progress: Progress
    ) -> list[Likelihood] | None:
        if not continuations:
            return []
        work = LikelihoodWork(self._engine, continuations)
        with self._asking():
            complete = self._run(work, len(continuations), progress)
        return work.results() if complete else None

    def generate(
        self, prompts: Sequence[Prompt], decode: Decode, progress: Progress
    ) -> list[list[int]] | None:
        """Returns each prompt's new tokens, with the one that ended them."""
        if not prompts:
            return []
        with self._asking(), self._engine.weights_kept_ready():
            work = GenerationWork(self._engine, prompts, decode, most_cached_tokens(self._engine))
            complete = self._run(work, len(prompts), progress)
        return work.results() if complete else None

    @contextmanager
    def _asking(self) -> Iterator[None]:
        # Every pass has another shape, for which compiled blocks would compile again. So would
        # cuDNN's attention, which is why it is not among the kernels.
        with (
            self._engine.scoring(),
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(_SDPA_KERNELS),
        ):
            yield

    def _run(self, work: ReplicaWork, total: int, progress: Progress) -> bool:
        """Returns whether every replica finished before an interruption."""
        mesh, seq_len, reported = self._engine.mesh, self._engine.seq_len, 0
        while True:
            mine = torch.zeros(mesh.layout.replicas, dtype=torch.int64)
            mine[mesh.replica] = work.done
            of_each_replica = mesh.world.exchange.post(mine)  # sent along with the stop flag
            interrupted, done = self._interrupted(), int(of_each_replica().sum())
            if done > reported:
                progress(reported := done, total)
            if done == total or interrupted:
                return done == total
            for _ in range(self._engine.passes_at_once):
                if work.finished:
                    self._run_filler()
                else:
                    self._backoff.run(lambda plan: work.step(plan.micro_batch_size * seq_len))

    def _run_filler(self) -> None:
        packed = RowPacker(self._engine.mesh.device).pack([np.zeros(1, np.int32)])
        read_logits(self._engine, packed, packed.places[0], lambda logits, _: logits[:, 0])
