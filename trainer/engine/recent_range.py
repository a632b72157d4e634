"""Says how high an update's loss and gradient norm may be, judging by the updates before it.

Everything is a tensor on the device and no branch depends on a value, so the host never waits.
Values are compared as logarithms, so that a margin is a ratio and suits any model. Levels and
spreads are quantiles, so that a few odd values among them change little.
"""

import math

import torch
from torch import Tensor

from ..devices import Device
from ..state import SpikeHistory

WINDOW = 64  # updates that the spread is taken from
FEWEST = 5  # updates that are needed to judge another; the level is taken from this many too
PATIENCE = 10  # skips in a row, after which the margins widen no further

# These pairs are for 1 + loss, and for the gradient's norm.
LEAST_MARGINS = (1.07, 3.0)  # in a very steady run, many deviations are still a harmless change
WIDENING = (1.2, 10.0)  # so that a moderate shift which lasts becomes the new level

# The upper quartile of |a - b|, where a and b are independent standard normal values.
_QUARTILE_OF_CHANGES = 1.627


class RecentRange:
    """Holds the loss, gradient norm and count of targets of the latest updates that were made."""

    def __init__(self, history: SpikeHistory, device: Device) -> None:
        rows = (history.losses, history.grad_norms, history.targets)
        padded = [([math.nan] * WINDOW + row)[-WINDOW:] for row in rows]
        # [3, WINDOW], oldest first, with NaN where there is no update yet.
        self._values = device.upload(torch.tensor(padded, dtype=torch.float64, device="cpu"))
        ratios = torch.tensor([LEAST_MARGINS, WIDENING], dtype=torch.float64, device="cpu")
        self._least_margins, self._widening = device.upload(ratios.log())

    def exceeded_by(self, update: Tensor, deviations: float, in_a_row: Tensor) -> Tensor:
        """Returns two flags: whether the loss is too high, and whether the gradient's norm is.

        `update` is its loss, norm and count of targets. `in_a_row` counts the skips just before it.
        """
        past, known = _logarithms(self._values), self._values[0].isfinite().sum()
        # The last value counts too, so that the level follows a rise as soon as one is accepted.
        level = torch.maximum(_quantile(past[:, -FEWEST:], 0.5), past[:, -1])
        # Changes from step to step, less their trend: the fast fall of a young run is not noise.
        changes = past.diff()
        noise = (changes - _quantile(changes, 0.5)[:, None]).abs()
        deviation = _quantile(noise, 0.75) / _QUARTILE_OF_CHANGES
        deviation *= 1 + FEWEST / known.double()  # a few values may lie close together by chance

        margin = torch.maximum(deviations * deviation, self._least_margins)
        # A mean over fewer targets is noisier, as in a short last batch or a reduced batch size.
        margin *= (_quantile(self._values[2:], 0.5) / update[2]).clamp(min=1).sqrt()
        margin += self._widening * in_a_row.clamp(max=PATIENCE) / PATIENCE
        return (_logarithms(update) > level + margin) & (known >= FEWEST)

    def add(self, update: Tensor, *, when: Tensor) -> None:
        moved_on = torch.cat([self._values[:, 1:], update[:, None]], dim=1)
        self._values = torch.where(when, moved_on, self._values)

    def clear(self) -> None:
        self._values = torch.full_like(self._values, math.nan)

    def write_to(self, history: SpikeHistory) -> None:
        """Copies the values into `history`, which waits for the device."""
        history.losses, history.grad_norms, history.targets = (
            [value for value in row if not math.isnan(value)] for row in self._values.tolist()
        )


def _logarithms(values: Tensor) -> Tensor:
    # With 1 added, a loss that goes from 0.001 to 0.01 has hardly changed.
    return torch.stack([values[0] + 1, values[1] + 1e-12]).log()


def _quantile(rows: Tensor, fraction: float) -> Tensor:
    """Returns a quantile of each row without its NaNs, taking the higher of two neighbours."""
    last = (rows.isfinite().sum(1, keepdim=True) - 1).clamp(min=0)
    ordered = rows.nan_to_num(nan=math.inf).sort().values
    return ordered.gather(1, (last * fraction).ceil().long())[:, 0]
