"""Works out a run's blend from the recipe's weights and the shares that steering has set.

A scheduled weight, an edit on resume and a steering decision all take effect in the same way: the
step that first sees other weights begins a new segment.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ...data.config import Source
from ...data.rows.blend import TrainingRows
from ...data.rows.segments import Blend, shares_of
from ..state import TrainState
from ..tracking.record import Record


@dataclass(frozen=True)
class Blending:
    """The recipe's training sources, whose weights may change from step to step."""

    sources: Mapping[str, Source]
    rows: TrainingRows

    def weights_after(self, step: int) -> dict[str, float]:
        """Returns the recipe's weights for the update that follows `step`."""
        return self.rows.weights({n: s.weight_after(step) for n, s in self.sources.items()})

    def planned(self, state: TrainState, global_batch_size: int) -> TrainingRows:
        """Returns the run's rows as they will be if nothing is steered or edited from now on."""
        blend = Blend(state.blend)
        changes = {step for source in self.sources.values() for step in source.weight_steps()}
        for step in [state.step, *sorted(step for step in changes if step > state.step)]:
            start = state.consumed_train_samples + (step - state.step) * global_batch_size
            blend = blend.changed(start, self.weights_after(step))
        return self.rows.blended(blend)

    def follow(self, blend: Blend, state: TrainState) -> tuple[Blend, list[Record]]:
        """Returns the blend for the next update, and a record if the recipe's part has changed.

        It also brings `state` up to date with that blend.
        """
        weights = self.weights_after(state.step)
        before = state.blend[-1].recipe_weights if state.blend else weights
        if is_new_stage := shares_of(weights) != shares_of(before):
            # Steering starts again from a weight that the user has edited, and from any share that
            # was high only because every other source was resting.
            had_others = before.keys() - state.steered_shares.keys()
            state.steered_shares = {
                name: share
                for name, share in state.steered_shares.items()
                if had_others and before.get(name, 0) == weights[name]
            }
            state.stage_began = state.step
        steered = _with_shares(weights, state.steered_shares) if state.steered_shares else None
        blend = blend.changed(state.consumed_train_samples, weights, steered)
        state.blend = blend.segments
        if not is_new_stage:
            return blend, []
        shares = blend.shares(state.consumed_train_samples)
        listed = {name: float(shares.get(name, 0)) for name in self.sources}
        return blend, [{"kind": "blend", "step": state.step, "weights": listed}]


def _with_shares(weights: Mapping[str, float], shares: Mapping[str, float]) -> dict[str, float]:
    """Gives some sources these shares. The others divide the rest by their weights."""
    others = sum(weight for name, weight in weights.items() if name not in shares)
    scale = (1 - sum(shares.values())) / others if others else 0
    return {name: shares.get(name, round(weight * scale, 12)) for name, weight in weights.items()}
