"""Works out how likely each continuation is.

The requests are sorted so that those which begin alike are neighbours. Each replica takes a run of
them, of about equal cost, and cuts it into forward passes.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..engine.engine import Engine
from ..torch_internals import assert_on_device
from .logits import read_logits
from .packing import Packer, RowPacker, TreePacker
from .requests import Continuation, Likelihood, Tokens


class LikelihoodWork:
    """This replica's part of the continuations, and the results so far."""

    def __init__(self, engine: Engine, continuations: Sequence[Continuation]) -> None:
        self._engine, mesh = engine, engine.mesh
        # A request is its input and its targets. Equal ones are computed once, and so tie exactly.
        self._keys = [_key(request) for request in continuations]
        self._counts = Counter(key for key in self._keys if key[1])
        self._columns = {key: column for column, key in enumerate(self._counts)}
        self._targets: dict[bytes, list[bytes]] = {}
        for inputs, targets in self._counts:
            self._targets.setdefault(inputs, []).append(targets)

        sequences = [_tokens(inputs) for inputs in self._targets]
        caches = engine.can_cache(max(map(len, sequences), default=0))
        self._packer: Packer = (TreePacker if caches else RowPacker)(mesh.device)
        sequences.sort(key=self._packer.sort_key)
        costs = self._packer.costs(sequences)
        replicas = (np.cumsum(costs) - costs) * mesh.layout.replicas // max(1, costs.sum())
        mine = slice(*np.searchsorted(replicas, [mesh.replica, mesh.replica + 1]))
        self._sequences, self._costs = sequences[mine], costs[mine]
        self._lengths = np.array([len(sequence) for sequence in self._sequences], np.int64)
        self._next = 0

        # A continuation of no tokens needs no work.
        self.done = len(self._keys) - self._counts.total() if mesh.replica == 0 else 0
        # Each request's log-probability, and how many of its tokens were not the likeliest.
        self._table = torch.zeros(
            len(self._columns), 2, dtype=torch.float64, device=mesh.device.location
        )

    @property
    def finished(self) -> bool:
        return self._next == len(self._sequences)

    def step(self, budget: int) -> None:
        ahead = slice(self._next, self._next + budget)
        count = self._packer.fitting(self._lengths[ahead], self._costs[ahead], budget)
        sequences = self._sequences[self._next : self._next + count]
        packed, pairs, answered = self._packer.pack(sequences), [], 0
        for sequence, places in zip(sequences, packed.places, strict=True):
            for targets in self._targets[inputs := sequence.tobytes()]:
                tokens, column = _tokens(targets), self._columns[inputs, targets]
                pairs.append(
                    np.stack([places[-len(tokens) :], tokens, np.full_like(tokens, column)])
                )
                answered += self._counts[inputs, targets]
        places, tokens, columns = np.concatenate(pairs, axis=1)
        order, device = np.argsort(places, kind="stable"), self._engine.mesh.device
        wanted, rows = np.unique(places[order], return_inverse=True)
        listed = device.upload(torch.from_numpy(np.stack([rows, tokens[order], columns[order]])))

        def read(logits: Tensor, chunk: slice) -> Tensor:
            first, last = np.searchsorted(rows, [chunk.start, chunk.stop]).tolist()
            row, token = listed[0, first:last] - chunk.start, listed[1, first:last]
            assert_on_device(
                token.max() < logits.shape[1], "a target is past the model's vocabulary"
            )
            missed = logits.argmax(-1)[row] != token
            return torch.stack([logits.log_softmax(-1)[row, token], missed], dim=1).double()

        found = read_logits(self._engine, packed, wanted, read)
        if found is not None and self._engine.reports_loss:
            self._table.index_add_(0, listed[2], found)
        self._next += count
        self.done += answered

    def results(self) -> list[Likelihood]:
        """Returns those of all replicas. Every rank must call this."""
        table = self._engine.mesh.world.sum_on_device(self._table).tolist()
        found = {key: Likelihood(table[i][0], not table[i][1]) for key, i in self._columns.items()}
        return [found[key] if key[1] else Likelihood(0.0, True) for key in self._keys]


def _key(request: Continuation) -> tuple[bytes, bytes]:
    whole = np.concatenate([request.context, request.tokens]).astype(np.int32)
    return whole[:-1].tobytes(), whole[len(request.context) :].tobytes()


def _tokens(content: bytes) -> Tokens:
    return np.frombuffer(content, np.int32)
