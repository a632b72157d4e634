"""Experts that are spread over ranks give the numbers of a model that runs each row alone."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from heldout.data.rows.batch import LocalBatch
from heldout.trainer.engine.batch_plan import BatchPlan
from heldout.trainer.parallel.blocks import Execution
from heldout.trainer.parallel.layout import Layout
from heldout.trainer.parallel.mesh import Mesh
from heldout.trainer.parallel.sharding import local_shard
from tests.ranks import run_ranks
from tests.trainer.model.hf.mixtures import FAMILIES, check_step, engine_for, joined, mixture, rows

pytestmark = pytest.mark.slow


def each_family():
    with joined() as world:
        for family in FAMILIES:
            check_step(world, partial(mixture, family), {"ep": 2})


def test_each_family_has_one_process_gradients_under_ep_and_fsdp():
    run_ranks(4, each_family)


def each_layout():
    qwen = partial(mixture, "qwen3_moe")
    with joined() as world:
        for axes, options in [
            ({}, {}),
            ({"ep": 4}, {"recompute": "full", "size": 1}),
            ({"ep": 2}, {"recompute": "selective"}),
            ({"ep": 2, "dp_replicate": 2}, {"size": 1}),
            # transformers' routers take their softmax in fp32.
            ({"ep": 2, "tp": 2}, {"dtype": torch.float64, "tolerance": 1e-6}),
        ]:
            check_step(world, qwen, axes, **options)
        # Three experts on each rank are cut across, or unevenly where no size is even.
        odd = partial(mixture, "gpt_oss", num_local_experts=6, hidden_size=15)
        check_step(world, partial(odd, intermediate_size=7), {"ep": 2})
        engine = check_step(world, partial(mixture, "mixtral", num_local_experts=2))
    return local_shard(engine.model.parameters["lm.model.layers.0.mlp.experts.down_proj"]).shape


def test_layouts_and_recomputation_change_nothing_and_few_experts_are_cut_evenly():
    assert run_ranks(4, each_layout) == [(2, 4, 24)] * 4


def lopsided(trained=""):
    """No token goes to the second rank's experts."""
    lm = mixture("gpt_oss")
    for layer in lm.model.layers:
        layer.mlp.router.bias.data[2:] = -30
    for name, parameter in lm.named_parameters():
        parameter.requires_grad_(trained in name)
    return lm


def idle_ranks():
    with joined() as world:
        for trained in ("", "experts", "router", "layers.1.self_attn", "lm_head"):
            for recompute in ("none", "full"):
                new_lm = partial(lopsided, trained)
                check_step(world, new_lm, {"ep": 2}, rows([9]), recompute=recompute)


def test_rank_with_only_filler_and_idle_experts_stays_in_step_whatever_is_frozen():
    run_ranks(2, idle_ranks)


def in_bf16():
    # With every expert chosen, rounding cannot change the routing.
    with joined() as world:
        for family, key in (("mixtral", "num_local_experts"), ("qwen2_moe", "num_experts")):
            new_lm = partial(mixture, family, **{key: 2})
            check_step(world, new_lm, {"ep": world.size}, dtype=torch.bfloat16, tolerance=0.05)


@pytest.mark.parametrize("ranks", [1, 2])
def test_bf16_tracks_fp32(ranks):
    run_ranks(ranks, in_bf16)


def compiled(axes, recompute):
    torch.compile = partial(torch.compile, backend="aot_eager")
    with joined() as world:
        new_lm = partial(mixture, "mixtral", num_hidden_layers=3)
        check_step(world, new_lm, axes, compile=True, recompute=recompute)
    return counters["stats"]["unique_graphs"], list(counters["graph_break"])


@pytest.mark.parametrize(
    "recompute", [pytest.param("none", marks=pytest.mark.exhaustive), "selective"]
)
def test_layers_share_one_compiled_graph_for_training_and_one_for_scoring(recompute):
    assert run_ranks(1, compiled, {}, recompute) == [(2, [])]


def test_compiled_and_recomputed_blocks_exchange_tokens():
    run_ranks(2, compiled, {"ep": 2}, "full")


def rehearse_on_first_rank():
    with joined() as world:
        mesh, seen = Mesh(world, Layout(2, ep=2), rehearsal=True), []
        if world.rank == 0:
            lm = mixture("mixtral")
            activation = lm.model.layers[0].mlp.experts.act_fn
            activation.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
            engine = engine_for(lm, mesh, Execution())
            for training in (True, False):
                engine.rehearse(LocalBatch(rows([12, 12]), [2, 2]), BatchPlan(4, 2, 4), training)
    return seen


def test_rehearsal_needs_no_other_rank_and_leaves_room_for_twice_an_even_load():
    choices = 2 * 12 * 2
    assert run_ranks(2, rehearse_on_first_rank) == [[2 * choices] * 2, []]
