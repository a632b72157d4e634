"""Applies the controller to a run: feeds it each round, and records what it decided and why.

A decision sets `state.steered_shares`, which the blend follows from the next update on.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ...data.rows.segments import shares_of
from ..state import SteeredRound, SteeredSet, TrainState
from ..tracking.measure import LOSS, Measure, regression
from ..tracking.record import Record
from .controller import Advice, advise, allot, is_out_of_reach
from .schedule import Schedule


@dataclass(frozen=True)
class Protection:
    """A set's `protected_by` source, with the budget that steering keeps the set within."""

    source: str
    budget: float
    schedule: Schedule
    measure: Measure = LOSS


@dataclass(frozen=True)
class Steering:
    """Raises or lowers the share of each source that protects a set, after each round."""

    protections: Mapping[str, Protection]  # by set

    def forget_changed(self, state: TrainState, changed: set[str]) -> None:
        """Drops what `state` holds for sets that changed or are no longer steered."""
        kept = {n: s for n, s in state.steering.items() if n not in changed}
        if self.protections.keys() - kept.keys():
            state.stage_began = state.step
        state.steering = {name: kept.get(name, SteeredSet()) for name in self.protections}
        sources = {protection.source for protection in self.protections.values()}
        state.steered_shares = {n: s for n, s in state.steered_shares.items() if n in sources}

    def looks_early(self, name: str, state: TrainState) -> bool:
        """Returns whether a set has an extra round, as it could be far past its budget by its next.

        These come 1, 2, 4, ... steps into a stage, when forgetting is fastest, and soon after a
        round that found the set heading past its budget.
        """
        protection, since = self.protections.get(name), state.step - state.stage_began
        if protection is None or state.step < protection.schedule.start:
            return False
        is_early = since.bit_count() == 1 and since < (protection.schedule.interval or 0)
        return is_early or state.step == state.steering[name].next_look

    def observe(self, state: TrainState, results: Mapping[str, Record]) -> list[Record]:
        """Updates the steered shares in `state`, and returns a record for each set's decision."""
        now = _floats(state.blend[-1].weights) if state.blend else {}
        advice = {}
        for name, protection in self.protections.items():
            change, share = regression(results.get(name, {})), now.get(protection.source, 0)
            if change is None or not math.isfinite(change):  # `Decisions` warns of both
                continue
            steered = state.steering[name]
            if steered.rounds and steered.rounds[-1].step == state.step:  # a reopened round
                continue
            steered.rounds = [
                *_of_this_stage(steered.rounds, state),
                SteeredRound(step=state.step, change=change, share=share),
            ]
            if state.step:
                interval = protection.schedule.interval or 1
                advice[name] = advise(steered.rounds, protection.budget, interval)
                steered.wanted = advice[name].share
        if not advice:
            return []
        # A source gets what its neediest set last asked for.
        wanted = {p.source: now.get(p.source, 0.0) for p in self.protections.values()}
        for source in {self.protections[name].source for name in advice}:
            sets = (state.steering[n] for n, p in self.protections.items() if p.source == source)
            wanted[source] = max(wanted[source] if s.wanted is None else s.wanted for s in sets)
        state.steered_shares = allot(wanted, _floats(state.blend[-1].recipe_weights))
        records = [self._record(name, each, state) for name, each in advice.items()]
        for record in records:
            soon = advice[record["set"]].look_again if record["action"] == "raise" else None
            state.steering[record["set"]].next_look = soon
        return records

    def _record(self, name: str, advice: Advice, state: TrainState) -> Record:
        protection, rounds = self.protections[name], state.steering[name].rounds
        source, budget, last = protection.source, protection.budget, rounds[-1]
        share = state.steered_shares[source]
        action = _direction(last.share, share)
        out_of_reach = is_out_of_reach(rounds, budget, advice, share)
        outcome = {
            "raise": f"{source} rises from {last.share:.1%} to {share:.1%}",
            "lower": f"{source} falls from {last.share:.1%} to {share:.1%}",
            "hold": f"{source} stays at {share:.1%}",
        }["hold" if f"{last.share:.1%}" == f"{share:.1%}" else action]
        # The controller works with the sign at which lower is better; users read the set's own.
        change, forecast = map(protection.measure.badness, (last.change, advice.forecast))
        reason = f"{name} is at {change:+z.4f} and heading for {forecast:+z.4f}, "
        if out_of_reach:
            reason += (
                f"past its budget of {budget:g}, and no share of {source} can hold it: {outcome}, "
                "its limit. Lower optimizer.lr, replay data more like the set, or raise the budget"
            )
        else:
            reason += f"{_standing(advice, budget)}: {outcome}"
            if _direction(last.share, advice.share) != action:
                reason += ", as the floors and the other sets allow"
        return {
            "kind": "steering",
            "step": state.step,
            "set": name,
            "source": source,
            "previous_weight": last.share,
            "weight": share,
            "action": action,
            "forecast": forecast,
            "out_of_reach": out_of_reach,
            "reason": reason,
        }


def _of_this_stage(rounds: list[SteeredRound], state: TrainState) -> list[SteeredRound]:
    """Returns the earlier rounds of this stage, after the last one from before it.

    That one is dated to the stage's start, as the trend since then is all that matters.
    """
    before = [r for r in rounds if r.step <= state.stage_began][-1:]
    return [
        *(r.model_copy(update={"step": state.stage_began}) for r in before),
        *(r for r in rounds if r.step > state.stage_began),
    ]


def _floats(weights: Mapping[str, float]) -> dict[str, float]:
    return {name: float(share) for name, share in shares_of(weights).items()}


def _direction(before: float, after: float) -> str:
    return "hold" if abs(after - before) < 1e-8 else "raise" if after > before else "lower"


def _standing(advice: Advice, budget: float) -> str:
    if advice.forecast > advice.high:
        return f"{'past' if advice.forecast > budget else 'near'} its budget of {budget:g}"
    if advice.forecast < advice.low:
        return f"with room in its budget of {budget:g}"
    return f"on course for its budget of {budget:g}"
