"""The balancing loss and the experts' load, against transformers and against sums by hand."""

from functools import partial

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from heldout.trainer.model.hf.routers import Balancing
from heldout.trainer.parallel.copying import copy_model
from heldout.trainer.tracking.keys import points
from tests.trainer.model.folders import recent_transformers
from tests.trainer.model.hf.mixtures import (
    FAMILIES,
    TOP_K,
    Balanced,
    check_step,
    joined,
    mixture,
    rows,
)

pytestmark = pytest.mark.slow

ROUTED = {"num_local_experts": 4, "num_experts_per_tok": TOP_K}


def auxiliary(model, lengths=(9,)):
    batch = rows(lengths)
    return model(batch.inputs, batch.document_ids)[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_load_and_gradients_are_those_of_each_row_alone(family):
    with joined() as world:
        check_step(world, partial(mixture, family), size=3)


@pytest.mark.parametrize(("size", "recompute"), [(1, "full"), (5, "selective")])
def test_micro_batches_and_recomputation_change_nothing(size, recompute):
    with joined() as world:
        check_step(world, partial(mixture, "mixtral"), size=size, recompute=recompute)


def test_coefficient_of_zero_gives_the_plain_gradient_and_still_logs_the_load():
    plain = partial(mixture, "mixtral", router_aux_loss_coef=0.0)
    assert list(auxiliary(Balanced(plain()))) == ["expert_load/0", "expert_load/1"]
    with joined() as world:
        check_step(world, plain)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {}),
        # Its experts are not given the router's choices.
        pytest.param(
            "llama4_text",
            ROUTED | {"router_aux_loss_coef": 0.5, "intermediate_size_mlp": 8},
            marks=recent_transformers,
        ),
    ],
)
def test_one_row_in_one_layer_has_the_loss_of_transformers(family, options):
    lm, kept = mixture(family, num_hidden_layers=1, **options), []
    router = next(m for name, m in lm.named_modules() if name.endswith((".gate", ".router")))
    router.register_forward_pre_hook(lambda m, args: kept.append(args[0][:9] @ m.weight.T))
    found = auxiliary(Balanced(lm))
    expected = 0.5 * load_balancing_loss_func(tuple(kept), 4, TOP_K)
    torch.testing.assert_close(found["router_loss"][0, 0], expected)
    assert found["expert_load/0"].values.sum() == 9 * TOP_K


def test_load_follows_the_choices_made_where_a_bias_overrules_the_logits():
    lm = mixture("deepseek_v3")
    lm.model.layers[1].mlp.gate.e_score_correction_bias[1::2] = 100
    (name, counts), *others = auxiliary(Balanced(lm), (9, 3)).items()
    assert (name, counts.values.tolist(), others) == ("expert_load/1", [0, 12, 0, 12], [])


def test_second_router_of_a_layer_is_counted_apart():
    lm = mixture("jetmoe", **ROUTED, kv_channels=4, num_hidden_layers=1)
    assert list(auxiliary(Balanced(lm))) == ["expert_load/0", "expert_load/0.1", "router_loss"]


def test_copy_of_a_model_watches_its_own_routers():
    model = Balanced(mixture("mixtral"))
    expected, copy = auxiliary(model), copy_model(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(auxiliary(copy)["router_loss"], expected["router_loss"])


def test_dense_model_has_no_balancing():
    lm = mixture("llama")
    assert Balancing.attach(lm, lm.model.layers) is None


def test_loss_that_cannot_be_trained_is_reported():
    lm = mixture("doge", is_moe=True, num_experts=16, num_experts_per_tok=2)
    problem = Balancing.attach(lm, lm.model.layers).problem
    assert "router_aux_loss_coef 0.001" in problem
    assert "no balancing loss is trained" in problem


def test_dashboards_get_the_busiest_experts_load_over_the_mean():
    record = {
        "kind": "train",
        "step": 3,
        "expert_load": {"0": [0.5, 0.25, 0.25, 0], "2": [0.5] * 2},
    }
    assert list(points(record)) == [
        ("train/expert_imbalance/0", 3, 2.0),
        ("train/expert_imbalance/2", 3, 1.0),
    ]
