import weakref
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import pytest

from heldout.trainer import Recipe
from heldout.trainer.parallel.joining import join
from heldout.trainer.parallel.mesh import Mesh
from heldout.trainer.setup.engines import start_engine
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from tests.ranks import run_ranks
from tests.runs import tiny


def layers_held_while_loading(values):
    """Which of the two layers, built with real storage, are alive when a checkpoint is read."""
    weights, held = [], []

    def build():
        model = job.model_spec.build().to_empty(device="cpu")
        weights.extend(weakref.ref(next(layer.parameters())) for layer in plan.blocks(model))
        return model

    def load(tensors, group):
        held.extend(weight() is not None for weight in weights)

    with join(timedelta(minutes=1)) as world:
        job = plan_job(Recipe.model_validate(values), 2, UserParts(), training=True)
        plan, spec = job.model_spec.plan, replace(job.model_spec, build=build)
        mesh = Mesh(world, job.layout)
        start_engine(replace(job, model_spec=spec), mesh, None, SimpleNamespace(load=load))
    return held


@pytest.mark.slow
def test_a_pipeline_rank_frees_the_other_stage_before_it_reads_a_checkpoint(tmp_path):
    values = tiny(tmp_path, parallelism={"pp": 2})
    first, second = run_ranks(2, layers_held_while_loading, values)
    assert (first[1], second[0]) == (False, False)
