"""Decides when a run ends or pauses, in a way that all ranks agree on.

A run ends at its last step or when a validation rule says so. It pauses, to be resumed later, for a
signal, a time limit or `exit_interval`. A rank that stopped alone would leave the others waiting in
a collective, so a signal only sets a flag, which the ranks exchange between steps and between
validation batches.
"""

import logging
import math
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from ..parallel.world import World
from ..state import TrainState
from .config import TrainingConfig
from .signals import handling

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_OUT_OF_TIME = 1_000  # no signal has this number

log = logging.getLogger(__name__)


class Interruptions:
    """Tells all ranks at once that any of them got a signal, or has passed the `deadline`."""

    def __init__(self, world: World, deadline: float = math.inf) -> None:
        """`deadline` is a value of `time.monotonic()`."""
        self._world, self._deadline = world, deadline
        self._received = self._cause = 0
        self.paused_for: str | None = None  # a signal's name or a recipe key, once the ranks agree

    def on_signals(self) -> AbstractContextManager[None]:
        def receive(number: int, frame: object) -> None:
            if number == self._received == signal.SIGINT:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait
            self._received = number

        return handling(SIGNALS, receive)

    def interrupted(self) -> bool:
        """Returns whether any rank got a signal or ran out of time. Every rank must call this."""
        if not self._cause:
            out_of_time = time.monotonic() >= self._deadline
            self._cause = self._world.highest(self._received or _OUT_OF_TIME * out_of_time)
            if self._cause == _OUT_OF_TIME:
                self.paused_for = "exit_duration_in_mins"
            elif self._cause:
                self.paused_for = signal.Signals(self._cause).name
        return bool(self._cause)


class Stop(Interruptions):
    """Adds the reasons to stop that only training has: its last step, its rules, its intervals."""

    def __init__(
        self,
        config: TrainingConfig,
        reason_to_stop: Callable[[TrainState], str | None],
        world: World,
        step: int,
        started: float,
    ) -> None:
        """`reason_to_stop` applies validation's stopping rules, such as early stopping.

        `step` is the step that this job began at, and `started` is its `time.monotonic()` then.
        """
        super().__init__(world, started + 60 * (config.exit_duration_in_mins or math.inf))
        self._config, self._reason_to_stop, self._first_step = config, reason_to_stop, step

    def ended(self, state: TrainState) -> bool:
        """Returns whether the run has made its last update. A run that only pauses has not."""
        return self.last_step(state) or self._reason_to_stop(state) is not None

    def last_step(self, state: TrainState) -> bool:
        return state.data_ended or state.step == self._config.train_iters

    def agreed(self, state: TrainState) -> bool:
        """Returns whether to end or pause at this step, and logs why. Every rank must call this."""
        interval, step = self._config.exit_interval, state.step
        if not self.interrupted():
            if self.ended(state):
                reason = self._reason_to_stop(state)
                log.info("Finished at step %d%s.", step, f": {reason}" if reason else "")
                return True
            if not (interval and step > self._first_step and step % interval == 0):
                return False
            self.paused_for = "exit_interval"
        log.info(
            "Stopping at step %d for %s. The same command resumes the run.", step, self.paused_for
        )
        return True

    def why_finished(self, state: TrainState) -> str:
        at_the_end = "its data ran out" if state.data_ended else "it reached its last step"
        return self._reason_to_stop(state) or at_the_end
