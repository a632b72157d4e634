"""An `auto` micro-batch: searched for at the start, and lowered if memory runs out later."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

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
    setting: str  # the hardware, layout and shapes that it holds for
    size: int
    tried: bool
    restarts: int = 0


class Backoff:
    """Owns one plan, training's or validation's, and the cap recorded for it in `folder`."""

    def __init__(
        self, key: str, plan: BatchPlan, policy: BackoffPolicy, world: World, folder: Path | None
    ) -> None:
        self.plan = plan
        self._key, self._policy, self._world, self._folder = key, policy, world, folder
        self._cap = Cap("", plan.micro_batch_size, tried=False)

    def search(self, attempt: Callable[[BatchPlan], None], setting: str) -> None:
        """Collective; `attempt` must not be. Skipped if this setting has a cap that was tried."""
        if not self.plan.auto:
            return
        start = Cap(f"{setting}, {self.plan.describe()}", self._cap.size, tried=False)
        cap = self._world.from_first(lambda: self._recorded(start))
        if not cap.tried:
            with self._world.together():
                size = find_batch_size(
                    lambda size: attempt(self.plan.with_size(size)), cap.size, self._policy
                )
            release_memory()
            cap = Cap(cap.setting, min(self._world.gather(size)), True, cap.restarts)
            self._world.from_first(lambda: self._record(cap, replace_others=True))
        if cap.size < start.size:
            log.info("%s: at most %d fits in memory", self._key, cap.size)
        self._cap, self.plan = cap, self.plan.capped(cap.size)

    def run(self, work: Callable[[BatchPlan], T]) -> T:
        """Runs `work`, which must be safe to start again, with a smaller plan if need be."""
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
        problem = f"out of memory at a micro-batch of {failed}"
        if not self.plan.auto and failed > 1:
            raise LoneRankError(
                f"{problem}; set {self._key}: auto, in place of any per-device size or "
                "accumulation steps. It finds a size that fits and keeps the global batch"
            ) from error
        size = next_size(self._policy, failed, error)
        if self._world.size == 1:
            log.warning("%s; trying again with %s at most %d", problem, self._key, size)
            self._cap, self.plan = Cap(cap.setting, size, True), self.plan.capped(size)
            self._record(self._cap)
            return
        # The other ranks are inside a collective, and only this rank's exit frees them. Restarts
        # are few, so each one after the first gives up twice as much as the one before.
        while size > max(1, failed >> cap.restarts):
            size = next_size(self._policy, size, error)
        self._record(Cap(cap.setting, size, False, cap.restarts + 1))
        remedy = f"set {self._key}: {size}"
        if self._folder:
            remedy = f"the job will use at most {size} when it is started again"
        raise LoneRankError(f"rank {self._world.rank} ran {problem}; {remedy}") from error

    def _files(self) -> list[Path]:
        return list(self._folder.glob(f"{self._key}-*.json")) if self._folder else []

    def _recorded(self, start: Cap) -> Cap:
        caps = []
        for path in self._files():
            try:
                caps.append(Cap(**json.loads(path.read_bytes())))
            except (TypeError, ValueError):
                log.warning("%s is damaged, and is ignored", path)
        matching = [cap for cap in caps if cap.setting == start.setting]
        return min(matching, key=lambda cap: cap.size, default=start)

    def _record(self, cap: Cap, *, replace_others: bool = False) -> None:
        if self._folder is None:
            return
        mine = self._folder / f"{self._key}-{self._world.rank}.json"
        with replacing(mine) as file:
            file.write(json.dumps(asdict(cap)).encode())
        for path in set(self._files()) - {mine} if replace_others else ():
            path.unlink()
