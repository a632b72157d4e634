"""Generates the answers to prompts, a token at a time, with continuous batching.

Each step is one forward pass. It gives every running answer its next token, and starts as many
waiting prompts as there are free slots in the KV cache. An answer that ends gives up its slot at
once. A model that cannot use a cache is given its whole sequences again at each step.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..engine.engine import Engine
from ..model.kv_cache import CacheUse, KVCache
from .answer import Answer
from .logits import read_logits
from .packing import Indices, Packed, RowPacker, TreePacker
from .requests import Decode, Prompt
from .sampling import choose

# Each running answer has a row of logits, which sampling copies several times.
MOST_SLOTS = 256
# The most of a device's free memory that the KV cache may fill.
CACHE_SHARE = 1 / 3


class GenerationWork:
    """This replica's part of the prompts, and their answers so far."""

    def __init__(
        self, engine: Engine, prompts: Sequence[Prompt], decode: Decode, most_cached: float
    ) -> None:
        self._most_cached = most_cached  # tokens
        self._engine, self._decode, self._mesh = engine, decode, engine.mesh
        answers = [Answer(index, prompt) for index, prompt in enumerate(prompts)]
        answers.sort(key=lambda answer: -answer.longest_input)
        self._answers = answers[self._mesh.replica :: self._mesh.layout.replicas]
        self._waiting = deque(answer for answer in self._answers if not answer.has_ended(decode))
        self._running: list[Answer] = []  # each in the cache's slot of the same index
        self._cache, self._budget, self._caches = KVCache(0, 0), 0, False

    @property
    def done(self) -> int:
        return len(self._answers) - len(self._waiting) - len(self._running)

    @property
    def finished(self) -> bool:
        return not (self._waiting or self._running)

    @property
    def cache_bytes(self) -> int:
        return self._cache.nbytes

    def step(self, budget: int) -> None:
        if budget != self._budget:  # memory ran out, so the running answers move to a smaller cache
            unfinished = [*self._running, *self._waiting]
            self._waiting = deque(sorted(unfinished, key=lambda answer: -answer.longest_input))
            self._running, self._budget = [], budget
        if not self._running:
            self._new_cache()
        continued = len(self._running)
        self._running += self._take_waiting()
        packed, wanted = self._pack_cached(continued) if self._caches else self._pack_whole()
        chosen = read_logits(
            self._engine, packed, wanted, lambda logits, rows: choose(logits, self._running[rows])
        )
        tokens = torch.empty(len(wanted), dtype=torch.int64) if chosen is None else chosen.cpu()
        tokens = self._mesh.from_last_stage(tokens)
        for answer, token in zip(self._running, tokens.tolist(), strict=True):
            answer.tokens.append(token)
        self._free_slots()

    def results(self) -> list[list[int]]:
        """Returns those of all replicas. Every rank must call this."""
        mine = {answer.index: answer.tokens for answer in self._answers if self._mesh.leads_replica}
        found = {i: tokens for part in self._mesh.world.gather(mine) for i, tokens in part.items()}
        return [found[index] for index in range(len(found))]

    def _new_cache(self) -> None:
        """Sizes the slots for the longest waiting prompt, and has as many as the budget allows."""
        length = self._waiting[0].longest_input
        tokens = int(min(self._budget, self._most_cached))
        slots = min(max(1, tokens // length), len(self._waiting), MOST_SLOTS)
        self._cache, self._caches = KVCache(slots, length), self._engine.can_cache(length)

    def _take_waiting(self) -> list[Answer]:
        taken: list[Answer] = []
        free, room = self._cache.slots - len(self._running), self._mesh.device.tokens_per_pass
        while self._waiting and len(taken) < free and room > 0:
            is_short = 2 * self._waiting[0].longest_input < self._cache.length
            if is_short and len(self._waiting) > 2 * self._cache.slots < MOST_SLOTS:
                break  # these are better left to the next cache, which has twice the slots or more
            taken.append(self._waiting.popleft())
            room -= taken[-1].length
        return sorted(taken, key=lambda answer: answer.sequence.tobytes())  # to share prefixes

    def _pack_whole(self) -> tuple[Packed, Indices]:
        packed = RowPacker(self._mesh.device).pack([answer.sequence for answer in self._running])
        return packed, np.array([places[-1] for places in packed.places])

    def _pack_cached(self, continued: int) -> tuple[Packed, Indices]:
        """The first `continued` running answers are in the cache, but for their newest tokens."""
        device, old, new = self._mesh.device, self._running[:continued], self._running[continued:]
        singles = [(answer.tokens[-1], answer.length - 1) for answer in old]
        packed = TreePacker(device).pack([answer.sequence for answer in new], singles)
        places = [*np.arange(continued)[:, None], *packed.places]  # by slot
        tokens = torch.from_numpy(np.concatenate(places))
        slots = torch.repeat_interleave(torch.tensor([len(part) for part in places]))
        writes = device.upload(torch.stack([tokens, slots, packed.batch.positions[0, tokens]]))
        longest = max((answer.length for answer in old), default=0)
        use = CacheUse(self._cache, continued, longest, writes.unbind())
        return replace(packed, use=use), np.array([part[-1] for part in places])

    def _free_slots(self) -> None:
        """Moves the last running answers into the slots of those that ended, to leave no gaps."""
        moves = []
        for slot in reversed(range(len(self._running))):
            if self._running[slot].has_ended(self._decode):
                last = self._running.pop()
                if slot < len(self._running):
                    self._running[slot] = last
                    moves.append((len(self._running), slot, last.length))
        for move in moves:  # last, so that running out of memory leaves no ended answer running
            self._cache.move(*move)


def most_cached_tokens(engine: Engine) -> float:
    """Returns how many tokens the KV cache has room for on every rank. All must call this.

    A micro-batch is fitted to one layer's activations, but the cache holds every layer's keys and
    values. Their size depends on the family and the layout, so it is measured on one token.
    """
    world, free = engine.mesh.world, engine.free_bytes()
    if not (engine.can_cache(1) and world.highest(int(math.isfinite(free)))):
        return math.inf
    prompts = [Prompt(np.zeros(1, np.int32), 1)] * engine.mesh.layout.replicas
    trial = GenerationWork(engine, prompts, str, 1)
    trial.step(1)
    return min(world.gather(CACHE_SHARE * free / max(1, trial.cache_bytes)))
