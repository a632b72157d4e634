"""Builds the parts with which `heldout tune` finds and times micro-batch sizes."""

from dataclasses import dataclass
from functools import partial

from ..engine.rehearsal import Headroom
from ..engine.search import BackoffPolicy, policy_of
from ..parallel.mesh import Mesh
from ..parallel.world import World
from ..recipe.recipe import Recipe
from .compilation import settle_compilation
from .engines import Rehearser, rehearser
from .job import Job, UserParts
from .planning import plan_job


@dataclass(frozen=True)
class TuningParts:
    job: Job
    mesh: Mesh
    policy: BackoffPolicy
    headroom: Headroom
    rehearse: Rehearser


def build_tuning_parts(recipe: Recipe, world: World) -> TuningParts:
    """Prepares the data and the mesh, but builds no model. Every rank must call this."""
    with world.together():
        policy = policy_of(recipe.training)
    planning = partial(plan_job, recipe, world.size, UserParts(), training=True)
    job = settle_compilation(world.first_then_others("preparing the data", planning), world)
    headroom, mesh = Headroom(world.device), job.mesh(world)
    return TuningParts(job, mesh, policy, headroom, rehearser(job, world, headroom))
