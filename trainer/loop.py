"""The training loop, which shows the order of events in a run.

Every rank runs this same loop, on parts that `setup/run.py` builds. `TrainState` records what is
already done at the current step, so a resumed run takes the same path as a new one and repeats no
finished validation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .engine.engine import Engine
from .saving.saver import Saver
from .state import TrainState
from .tracking.record import Record
from .training.meter import Meter
from .training.profiling import Profiler
from .training.step import Stepper
from .training.stopping import Stop
from .validation.rounds import Validator


@dataclass
class Loop:
    state: TrainState
    engine: Engine
    stepper: Stepper
    validator: Validator
    saver: Saver
    stop: Stop
    meter: Meter
    profiler: Profiler
    log: Callable[[Sequence[Record]], None]

    def run(self) -> None:
        self.validate()  # the baseline, or a round that a stop cut short
        self.checkpoint()
        while not self.stop.agreed(self.state):
            self.train_step()
            self.validate()
            self.checkpoint()
        self.finish()

    def train_step(self) -> None:
        self.profiler.before(self.state.step + 1)
        self.log(self.stepper.stream.follow(self.state))
        self.log(self.stepper.step(self.state))

    def validate(self) -> None:
        if due := self.validator.due(self.state, self.stop.last_step(self.state)):
            self.engine.catch_up(self.state)
            with self.meter.timing("validation"):
                self.log(self.validator.round(self.state, due))
        if self.stop.ended(self.state):
            self.engine.catch_up(self.state)
            with self.meter.timing("validation"):
                self.log(self.validator.test(self.state))

    def checkpoint(self) -> None:
        self.saver.raise_background_failure()
        if self.saver.due(self.state):
            self.engine.catch_up(self.state)
            with self.meter.timing("saving"):
                self.saver.save(self.state)

    def finish(self) -> None:
        self.profiler.close()
        self.engine.catch_up(self.state)
        with self.meter.timing("saving"):
            self.saver.save(self.state)
            self.saver.store.wait()
        self.meter.log_shares()
