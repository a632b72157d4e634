"""Decides on the device whether each update is made, so that no step waits for the host.

A gate sees only totals that are already summed over all ranks, so every rank decides alike. The
host learns what was decided in `catch_up`. If the run must stop, the gate blocks every update from
then on, so it does not matter how late that call comes.
"""

import logging
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from ..devices import Device
from ..errors import RunError
from ..state import SpikeHistory
from .config import SpikeConfig
from .recent_range import RecentRange

# In the order of a step's flags. A step is reported under the first that applies.
_REASONS = (
    "the loss or gradient was not finite",
    "the loss was far above its recent range",
    "the gradient norm was far above its recent range",
)

log = logging.getLogger(__name__)


class Gate:
    """Lets every update through until one is not finite, which stops the run."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._stopped_at = self._counter(0)  # a step, or 0
        self.skipped = self._counter(0)  # in the whole run, even under an earlier recipe

    def restore(self, history: SpikeHistory) -> None:
        self.skipped = self._counter(history.skipped)

    def forget_range(self) -> None:
        """Stops comparing updates with those made so far."""

    def blocks(self, step: int, finite: Tensor, update: Tensor) -> Tensor:
        """Returns whether to leave out an update, given its loss, norm and count of targets."""
        return self._stop(step, when=~finite)

    def catch_up(self, history: SpikeHistory) -> None:
        """Waits for the device and brings `history` up to date, or raises if the run must stop."""
        if step := int(self._stopped_at):
            raise RunError(
                f"the training loss or gradient was not finite at step {step}. It did not reach "
                "the weights or a checkpoint; try a lower optimizer.lr or more warmup_iters"
            )

    def _stop(self, step: int, *, when: Tensor) -> Tensor:
        """Returns whether the run has stopped, at this step or before."""
        self._stopped_at += (when & (self._stopped_at == 0)) * step
        return self._stopped_at > 0

    def _counter(self, value: int) -> Tensor:
        return torch.full((), value, dtype=torch.int64, device=self._device.location)


class SpikeGate(Gate):
    """Skips updates that are not finite or are far above the recent range, up to a limit."""

    def __init__(self, device: Device, config: SpikeConfig) -> None:
        super().__init__(device)
        self._config = config
        self._unread: dict[int, Tensor] = {}  # by step, a flag for each of `_REASONS`
        self.restore(SpikeHistory())

    def restore(self, history: SpikeHistory) -> None:
        super().restore(history)
        self._range = RecentRange(history, self._device)
        self._in_a_row = self._counter(history.skipped_in_a_row)
        self._series_began = self._counter(history.series_began)

    def forget_range(self) -> None:
        self._range.clear()

    def blocks(self, step: int, finite: Tensor, update: Tensor) -> Tensor:
        # A batch with no targets has no loss to judge, so it neither adds to a series nor ends one.
        has_targets, running = update[2] > 0, self._stopped_at == 0
        too_high = self._range.exceeded_by(update, self._config.threshold, self._in_a_row)
        flags = self._unread[step] = torch.cat([~finite[None], too_high & has_targets]) & running
        skip = flags.any()
        sound = has_targets & running & ~skip
        self._range.add(update, when=sound)
        self.skipped = self.skipped + skip
        self._series_began = (self._series_began + (skip & (self._in_a_row == 0)) * step) * ~sound
        self._in_a_row = (self._in_a_row + skip) * ~sound
        return skip | self._stop(step, when=skip & (self._in_a_row > self._config.max_in_a_row))

    def catch_up(self, history: SpikeHistory) -> None:
        if self._unread:
            self._warn_of_skips()
            self._range.write_to(history)
            counters = torch.stack([self.skipped, self._in_a_row, self._series_began])
            history.skipped, history.skipped_in_a_row, history.series_began = counters.tolist()
        if step := int(self._stopped_at):
            raise RunError(
                f"training.skip_spikes: {history.skipped_in_a_row} updates in a row were skipped, "
                f"from step {history.series_began} to step {step}. None reached the weights "
                "or a checkpoint, and the same recipe will stop here again. If the model has "
                "diverged, resume with a lower optimizer.lr. To pass over a stretch of bad data, "
                f"raise training.skip_spikes.max_in_a_row (now {self._config.max_in_a_row}). If "
                "the data has changed for good, pass these steps with training.skip_spikes: false"
            )

    def _warn_of_skips(self) -> None:
        flags = dict(zip(self._unread, torch.stack([*self._unread.values()]).tolist(), strict=True))
        self._unread.clear()
        reasons = {step: _REASONS[row.index(True)] for step, row in flags.items() if any(row)}
        for reason in _REASONS:
            if steps := [step for step in reasons if reasons[step] == reason]:
                log.warning("Skipped the update at %s: %s", _named(steps), reason)


def _named(steps: Sequence[int]) -> str:
    """Returns "step 3", or "steps 3, 7-9"."""
    groups = groupby(enumerate(steps), key=lambda pair: pair[1] - pair[0])
    series = [[step for _, step in group] for _, group in groups]
    spans = [f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in series]
    return f"step{'s' * (len(steps) > 1)} {', '.join(spans)}"
