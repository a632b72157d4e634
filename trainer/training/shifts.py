"""Recognises the changes to a run after which a higher loss is expected, and is not a spike."""

from ...data.rows.segments import shares_of
from ..state import TrainState

# Smaller changes keep the range, or frequent steering would leave no updates to judge by.
LARGE_MOVE = 0.05  # the part of the blend that steering moves between sources
LARGE_RISE = 2  # the factor on the learning rate; a warm-up at most doubles it in a step


def shift_is_expected(state: TrainState, lr: float) -> bool:
    """Returns whether the update after `state`, at the rate `lr`, is unlike those before it."""
    new_stage = state.stage_began == state.step
    return new_stage or _share_moved(state) > LARGE_MOVE or lr > LARGE_RISE * state.spikes.lr


def _share_moved(state: TrainState) -> float:
    """Returns the part of the blend that goes to other sources with the next update."""
    if len(state.blend) < 2 or state.blend[-1].start != state.consumed_train_samples:
        return 0
    before, now = (shares_of(segment.weights) for segment in state.blend[-2:])
    return sum(max(0.0, float(share - before.get(name, 0))) for name, share in now.items())
