"""A block whose `forward` was replaced on the instance runs as it was patched, on every path."""

import copy
from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch

from heldout.trainer.parallel.copying import copy_model
from tests.ranks import run_ranks, try_ranks
from tests.runs import changed
from tests.trainer.test_own_model import (
    INPUTS,
    assert_matches_plain_pytorch,
    recipe,
    seeded_model,
    trainer,
)


def halved(block, x):
    return type(block).forward(block, x) / 2


def by_closure(block):
    original = block.forward
    return lambda x: original(x) / 2


def by_global(block):
    return eval("lambda x: originals['block'](x) / 2", {"originals": {"block": block.forward}})


def stacked(block):
    for _ in range(5):
        block.forward = by_closure(block)
    return block.forward


PATCHES = {
    "stacked": stacked,
    "compiled": lambda block: torch.compile(by_closure(block), backend="eager"),
    "method": lambda block: MethodType(halved, block),
    "partial": lambda block: partial(halved, block),
    "closure": by_closure,
    "default": lambda block: lambda x, original=block.forward: original(x) / 2,
    "global": by_global,
}


def patched_model(kind):
    model = seeded_model()
    for block in model.body.blocks.values():
        block.forward = PATCHES[kind](block)
    return model


@pytest.mark.parametrize("kind", PATCHES)
def test_a_copy_runs_the_patch_on_its_own_weights(kind):
    model = patched_model(kind)
    expected, copied = model(INPUTS)[0], copy_model(model)
    assert not expected.equal(seeded_model()(INPUTS)[0])
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    assert copied(INPUTS)[0].equal(expected)


@pytest.mark.parametrize("kind", ["method", "closure"])
def test_recomputation_keeps_the_patch_in_a_run_and_after_it(tmp_path, kind):
    values = recipe(tmp_path, training={"activation_checkpointing": "full", "exit_interval": 2})
    model = patched_model(kind)
    for _ in range(2):  # the second run finds the first one's wrappers
        trainer(values, model).train()
    assert_matches_plain_pytorch(values, plain := patched_model(kind))
    torch.testing.assert_close(copy.deepcopy(model)(INPUTS)[0], plain(INPUTS)[0])


def _train_patched(values, kind):
    torch.compile = partial(torch.compile, backend="aot_eager")
    trainer(values, patched_model(kind)).train()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ranks", "changes"),
    [
        ("closure", 1, {"training": {"compile": True}}),
        ("global", 1, {"training": {"compile": True}}),
        ("compiled", 1, {"training": {"compile": True}}),
        ("closure", 2, {}),
        ("default", 2, {"parallelism": {"pp": 2}, "training": {"activation_checkpointing": True}}),
    ],
    ids=["compiled", "compiled-global", "compiled-twice", "fsdp", "pp"],
)
def test_compilation_and_sharding_keep_the_patch(tmp_path, kind, ranks, changes):
    values = changed(recipe(tmp_path), **changes)
    run_ranks(ranks, _train_patched, values, kind)
    assert_matches_plain_pytorch(values, patched_model(kind))


def _train_through_a_helper_object(values):
    model = seeded_model()
    helper = SimpleNamespace(run=(block := model.body.blocks["0"]).forward)
    block.forward = lambda x: helper.run(x) + 0
    trainer(values, model.double()).train()


@pytest.mark.slow
def test_a_patch_that_the_copy_cannot_follow_stops_the_run(tmp_path):
    values = recipe(tmp_path)
    for outcome in try_ranks(2, _train_through_a_helper_object, values, deadline=60):
        assert "it used the original's body.blocks.0." in str(outcome.error)
