"""Finds the size of an `auto` micro-batch at the start, and lowers it if memory runs out later.

The global batch never changes: a smaller micro-batch only means more micro-steps. A job of one rank
tries again at once. In a larger job the other ranks are waiting in a collective, so the rank that
ran out of memory records a lower cap in a file and exits, and the job's next start reads that cap.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self, TypeVar

from pydantic import NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from ...checkpointing.atomic import replacing
from ..devices import release_memory
from ..errors import LoneRankError
from ..parallel.world import World
from .batch_plan import BatchPlan
from .search import BackoffPolicy, find_batch_size, is_out_of_memory, next_size

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cap:
    """The largest micro-batch that a run may use."""

    setting: str  # the hardware, layout and shapes for which this cap is valid
    size: PositiveInt
    tried: bool  # whether this size was seen to fit, so that no search is needed
    restarts: NonNegativeInt = 0  # how many times running out of memory has made the job restart


@dataclass(frozen=True)
class CapFiles:
    """Stores caps for the next start of a run. Each rank that records a cap has its own file."""

    key: str  # the recipe key that is capped, such as training.micro_batch_size
    folder: Path | None  # with None, nothing is stored

    def lowest(self, default: Cap) -> Cap:
        """Returns the lowest cap that was recorded for `default`'s setting, or else `default`."""
        caps = []
        for path in self._paths():
            try:
                caps.append(TypeAdapter(Cap).validate_json(path.read_bytes()))
            except ValidationError:
                log.warning("%s is damaged, and is ignored", path)
        matching = [cap for cap in caps if cap.setting == default.setting]
        return min(matching, key=lambda cap: cap.size, default=default)

    def record(self, cap: Cap, rank: int, *, replace_others: bool = False) -> None:
        if self.folder is None:
            return
        mine = self.folder / f"{self.key}-{rank}.json"
        with replacing(mine) as file:
            file.write(json.dumps(asdict(cap)).encode())
        for path in set(self._paths()) - {mine} if replace_others else ():
            path.unlink()

    def _paths(self) -> list[Path]:
        found = self.folder.glob(f"{self.key}-*.json") if self.folder else ()
        return [path for path in found if path.stem.removeprefix(f"{self.key}-").isdecimal()]


class Backoff:
    """Holds training's or validation's batch plan, and shrinks it when memory runs out."""

    def __init__(
        self, plan: BatchPlan, cap: Cap, policy: BackoffPolicy, world: World, files: CapFiles
    ) -> None:
        self.plan = plan
        self._cap, self._policy, self._world, self._files = cap, policy, world, files

    @classmethod
    def fitted(
        cls,
        plan: BatchPlan,
        attempt: Callable[[BatchPlan], None],
        setting: str,
        policy: BackoffPolicy,
        world: World,
        files: CapFiles,
    ) -> Self:
        """Starts at the largest size at which `attempt` has enough memory on every rank.

        There is no search for a fixed size, or if an earlier start made one for this `setting`.
        Every rank must call this. `attempt` must not communicate with other ranks, because ranks
        may need different numbers of attempts.
        """
        start = Cap(f"{setting}, {plan.describe()}", plan.micro_batch_size, tried=False)
        if not plan.auto:
            return cls(plan, start, policy, world, files)
        cap = world.from_first(lambda: files.lowest(start))
        if not cap.tried:
            log.info("%s is auto: trying whether %d fits in memory", files.key, cap.size)
            with world.together():
                size = find_batch_size(lambda size: attempt(plan.with_size(size)), cap.size, policy)
            release_memory()
            cap = Cap(cap.setting, min(world.gather(size)), True, cap.restarts)
            world.from_first(lambda: files.record(cap, world.rank, replace_others=True))
        if cap.size < start.size:
            log.info("%s: at most %d fits in memory", files.key, cap.size)
        return cls(plan.capped(cap.size), cap, policy, world, files)

    def run(self, work: Callable[[BatchPlan], T]) -> T:
        """Runs `work(plan)`, and shrinks the plan if it runs out of memory.

        A job of one rank then runs `work` again, so `work` must be safe to repeat. A larger job,
        or one with a fixed size, raises an error instead.
        """
        while True:
            try:
                return work(self.plan)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._shrink(error)
            release_memory()

    def _shrink(self, error: Exception) -> None:
        failed, cap = self.plan.micro_batch_size, self._cap
        key, rank = self._files.key, self._world.rank
        problem = f"out of memory at a micro-batch of {failed}"
        if not self.plan.auto and failed > 1:
            raise LoneRankError(
                f"{problem}; set {key}: auto, in place of any per-device size or "
                "accumulation steps. It finds a size that fits and keeps the global batch"
            ) from error
        size = next_size(self._policy, failed, error)
        if self._world.size == 1:
            log.warning("%s; trying again with %s at most %d", problem, key, size)
            self._cap, self.plan = Cap(cap.setting, size, True), self.plan.capped(size)
            self._files.record(self._cap, rank)
            return
        # The other ranks are inside a collective, and only this rank's exit frees them. A job gets
        # few restarts, so the second at least halves the size, the third quarters it, and so on.
        while size > max(1, failed >> cap.restarts):
            size = next_size(self._policy, size, error)
        self._files.record(Cap(cap.setting, size, False, cap.restarts + 1), rank)
        remedy = f"set {key}: {size}"
        if self._files.folder:
            remedy = f"the job will use at most {size} when it is started again"
        raise LoneRankError(f"rank {rank} ran {problem}; {remedy}") from error
