"""Real families on every axis: one process against transformers, and two ranks against one."""

from contextlib import closing

import pytest

from tests.every_family import Checker
from tests.trainer.model.folders import recent_transformers

pytestmark = pytest.mark.slow
EXACT_UNDER = {
    "deepseek_v3": "DP TP PP CP EP",  # latent attention, shared experts
    "gemma2": "DP TP PP CP",  # capped scores and logits
    "gemma3_text": "DP TP PP CP",  # a scaled embedding, and two rotary tables
    "gpt_oss": "DP TP PP CP EP",  # attention sinks
    "granite": "DP TP PP CP",  # multipliers
    "mixtral": "DP TP PP CP EP",
    "olmo3": "DP TP PP CP",  # norms across all heads
    "phi": "DP TP PP CP",  # a bias in the head
    "phi3": "DP TP PP CP",  # fused projections
    "qwen3_5_text": "DP TP PP",  # linear attention
    "qwen3_moe": "DP TP PP CP EP",
    "smollm3": "DP TP PP CP",
}
CHANGED = ("gemma2", "gpt_oss")
# Between them, these have each kind of layer that an axis treats in its own way.
ALWAYS_ON_RANKS = ("deepseek_v3", "gemma3_text", "gpt_oss", "olmo3", "phi3", "qwen3_5_text")


def case(family, *marks):
    return pytest.param(family, marks=[*marks, *[recent_transformers] * (family in CHANGED)])


@pytest.fixture(scope="module")
def checker():
    with closing(Checker(deadline=180)) as checker:
        yield checker


@pytest.mark.parametrize("family", [case(f) for f in EXACT_UNDER if f not in ALWAYS_ON_RANKS])
def test_one_process_has_the_losses_and_gradients_of_transformers(checker, tmp_path, family):
    result = checker.check(family, tmp_path, axes=())
    assert (result.alone.verdict, result.packed, result.notes) == ("exact", True, [])


@pytest.mark.parametrize(
    "family",
    [case(f) if f in ALWAYS_ON_RANKS else case(f, pytest.mark.exhaustive) for f in EXACT_UNDER],
)
def test_losses_and_gradients_are_the_same_on_every_axis(checker, tmp_path, family):
    result = checker.check(family, tmp_path)
    assert not result.faults, result.describe()
    assert (result.alone.verdict, result.packed) == ("exact", True)
    assert result.axes_that_are("exact") == EXACT_UNDER[family].split()
    if family == "qwen3_5_text":
        assert "linear_attn (Qwen3_5GatedDeltaNet)" in result.axes["CP"].detail
    else:
        assert not result.notes
