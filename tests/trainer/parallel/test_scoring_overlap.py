"""Under PP, the stages score different micro-batches at the same time."""

import pytest
import torch.distributed as dist

from heldout.trainer import Recipe, Trainer
from heldout.trainer.engine.forward import ModelWithLoss
from heldout.trainer.parallel.layout import Layout
from heldout.trainer.parallel.pipeline import forward_turn
from tests.ranks import CONTEXT, run_ranks
from tests.runs import changed, evaluate, tiny


@pytest.mark.parametrize(("pp", "virtual"), [(2, 1), (3, 1), (2, 3), (4, 2)])
def test_a_rank_idles_only_while_the_pipeline_fills_and_drains(pp, virtual):
    layout, count = Layout(pp, pp=pp, virtual_stages=virtual), 3 * pp
    for rank in range(pp):
        turns = [forward_turn(m, s, layout) for m in range(count) for s in layout.stages_on(rank)]
        assert sorted(turns) == list(range(rank, rank + count * virtual))
    for number in range(count):
        turns = [forward_turn(number, stage, layout) for stage in range(layout.stages)]
        assert turns == list(range(turns[0], turns[0] + layout.stages))


def _score_and_meet(values, barrier):
    """The first rank's second pass and the second rank's first wait for each other."""
    forward, calls = ModelWithLoss.forward, []

    def meeting(stage, x):
        if stage.queue[0].scored is not None:  # a rehearsal has none
            calls.append(len(calls))
            if calls[-1] == 1 - dist.get_rank():
                barrier.wait(timeout=60)
        return forward(stage, x)

    ModelWithLoss.forward = meeting
    return Trainer(Recipe.model_validate(values)).evaluate()


@pytest.mark.slow
@pytest.mark.parametrize("virtual", [1, 2])
def test_two_stages_are_in_a_forward_pass_at_once(tmp_path, virtual):
    values = tiny(tmp_path, model={"num_hidden_layers": 4})
    spread = changed(values, parallelism={"pp": 2, "virtual_stages": virtual})
    results, _ = run_ranks(2, _score_and_meet, spread, CONTEXT.Barrier(2))
    for name, alone in evaluate(values).items():
        assert results[name]["loss"] == pytest.approx(alone["loss"], abs=1e-5)
