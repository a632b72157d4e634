"""Chooses the share of replay that keeps a set within its forgetting budget.

Everything here is a function of plain values. A set's change in loss is close to linear in the
logit of its replay's share, so that is what moves, by an amount proportional to the distance from a
band just under the budget. Three things make that work without tuning:

- It acts on a forecast, the recent level plus the recent trend, so it moves before the budget is
  passed and stops before the set is back within it.
- It measures distances against the range that the set has moved over. That is a guide to how much
  replay can move it, whatever the model, the rate and the size of the budget.
- It estimates the scatter of the rounds. A trend or a distance within it counts for little.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from statistics import fmean, linear_regression, median

from ..state import SteeredRound

LEAST_SHARE = 0.01  # of a steered source
MOST_SHARE = 0.9  # of all the steered sources together

_GAIN = 1.5  # logits, for a distance of the set's whole range
_MOST_UP, _MOST_DOWN = 2.5, 0.5  # logits in one round
_MOST_ADDED = 0.2  # to a share in one round
_LEAST_MARGIN = 0.04  # of the set's range
_ROUNDS_FOR_TREND, _ROUNDS_FOR_SWINGS = 3, 12
_FEWEST_FOR_NOISE, _MOST_FOR_NOISE = 5, 15


@dataclass(frozen=True)
class Advice:
    share: float
    forecast: float  # of the set's change
    low: float  # the band that the forecast is kept in
    high: float
    look_again: int | None  # the step for an extra round, if the set is in danger


def advise(rounds: Sequence[SteeredRound], budget: float, interval: int) -> Advice:
    """Returns the share that a set needs next, given its rounds in this stage of the run."""
    last, changes = rounds[-1], [0.0, *(r.change for r in rounds)]
    elapsed, noise = last.step - rounds[0].step, _noise(_settled(rounds))
    level, slope = _line(rounds[-_ROUNDS_FOR_TREND:], noise)
    forecast = level + slope * min(2 * interval, 3 * elapsed)
    span = max(budget, max(changes) - min(changes), 1e-9)
    margin = max(_LEAST_MARGIN * span, noise)
    low, high = budget - 1.5 * margin, budget - margin
    aim, move = (low + high) / 2, 0.0

    def streak(was_so: Callable[[SteeredRound], bool]) -> int:
        return len(list(takewhile(was_so, reversed(rounds[1:-1]))))

    def logits(change: float, was_so: Callable[[SteeredRound], bool]) -> float:
        gap = abs(change - aim)
        # A gap that noise could explain counts for little, until round after round confirms it.
        confirmed = streak(lambda r: (r.change > aim) == (change > aim))
        trust = gap**2 / (gap**2 + (2.5 * noise) ** 2 / max(1, confirmed - 1))
        # Replay is weaker than the range suggests if the gap stays, and stronger if shares swing.
        return _GAIN * gap / span * trust * (2 + streak(was_so)) / (2 + _reversals(rounds))

    if forecast > high:
        move = min(_MOST_UP, logits(forecast, lambda r: r.change > budget))
    elif max(level, forecast) < low and elapsed > interval:  # harm takes a while to show
        far_under = min(low - margin, budget / 2)
        move = -min(_MOST_DOWN, logits(max(level, forecast), lambda r: r.change < far_under))
    odds = math.exp(move) * last.share
    share = min(odds / (odds + 1 - last.share), last.share + _MOST_ADDED)
    soon = last.step + math.ceil(min(interval, elapsed) / 3) if forecast > budget else None
    return Advice(share, forecast, low, high, soon)


def allot(wanted: Mapping[str, float], recipe: Mapping[str, float]) -> dict[str, float]:
    """Returns the steered sources' shares, as near to `wanted` as every source's floor allows.

    `recipe` has the recipe's share of each source that does not rest.
    """
    least = min(LEAST_SHARE, 0.5 / len(wanted))
    floors = {name: min(least, recipe.get(name, least)) for name in wanted}
    extra = {name: max(0, share - floors[name]) for name, share in wanted.items()}
    others = sum(share for name, share in recipe.items() if name not in wanted)
    room = max(MOST_SHARE, 1 - others) - sum(floors.values())
    if not any(extra.values()) or (others and sum(extra.values()) <= room):
        room = sum(extra.values())
    scale = room / (sum(extra.values()) or 1)
    return {name: round(floors[name] + scale * extra[name], 9) for name in wanted}


def is_out_of_reach(
    rounds: Sequence[SteeredRound], budget: float, advice: Advice, granted: float
) -> bool:
    """Returns whether a set stays past its budget although its share can rise no further."""
    recent = rounds[-3:]
    stays_over = len(recent) == 3 and min(advice.forecast, *(r.change for r in recent)) > budget
    return stays_over and granted < advice.share - 1e-6 and granted < 1.05 * recent[1].share


def _line(rounds: Sequence[SteeredRound], noise: float) -> tuple[float, float]:
    """Fits a line, with its slope shrunk by what noise could explain. Returns end and slope."""
    steps, changes = [r.step for r in rounds], [r.change for r in rounds]
    if len(rounds) == 1:
        return changes[0], 0.0
    middle, slope = fmean(steps), linear_regression(steps, changes).slope
    error = noise / math.sqrt(sum((step - middle) ** 2 for step in steps))
    slope = math.copysign(max(0, abs(slope) - 1.5 * error), slope)
    return fmean(changes) + slope * (steps[-1] - middle), slope


def _reversals(rounds: Sequence[SteeredRound]) -> int:
    """Counts how often the share has lately turned from rising to falling, or back."""
    moves = pairwise(r.share for r in rounds[-_ROUNDS_FOR_SWINGS:])
    rises = (after > before for before, after in moves if abs(after - before) > before / 10)
    return sum(a != b for a, b in pairwise(rises))


def _settled(rounds: Sequence[SteeredRound]) -> Sequence[SteeredRound]:
    """Returns the rounds of the stage's later half, as its start is far rougher than the rest."""
    later = sum(2 * r.step >= rounds[0].step + rounds[-1].step for r in rounds)
    return rounds[-min(max(later, _FEWEST_FOR_NOISE), _MOST_FOR_NOISE) :]


def _noise(rounds: Sequence[SteeredRound]) -> float:
    """Estimates a round's scatter, from how far each lies off the line between its neighbours."""
    sizes = []
    for before, this, after in zip(rounds, rounds[1:], rounds[2:], strict=False):
        part = (this.step - before.step) / (after.step - before.step)
        expected = (1 - part) * before.change + part * after.change
        sizes.append(abs(this.change - expected) / math.hypot(1, part, 1 - part))
    return median(sizes) / 0.6745 if sizes else 0.0  # as a normal distribution's deviation
