"""The script that checks every family tells right from wrong, and never waits for good."""

import copy
import os
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest
import torch.distributed as dist

from heldout.trainer.errors import RunError
from tests.every_family import SCRIPTS, Failure, Ranks, check_family, measures, tables, tiny_models
from tests.trainer.model.folders import edit_config

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("gemma2", ["sliding_attention", "full_attention"]),
        ("qwen3_next", ["linear_attention", "full_attention"]),
        ("gpt_oss", ["sliding_attention", "full_attention"]),
    ],
)
def test_tiny_model_has_one_layer_of_each_kind(family, kinds):
    assert tiny_models.tiny_config(family).layer_types == kinds


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma2", {"sliding_window": 16}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("granite", {"logits_scaling": 1.0}),
        ("mixtral", {"num_experts_per_tok": 1}),
    ],
)
def test_leaving_out_what_makes_a_family_itself_is_seen(tmp_path, family, change):
    tiny_models.write_tiny_model(family, tmp_path)
    expected = measures.reference(tmp_path)
    edit_config(tmp_path, **change)
    gap, where = measures.largest_difference([measures.reference(tmp_path)], expected)
    assert gap > 100 * measures.TOLERANCE and "loss" in where


def test_model_that_sees_later_tokens_is_found_out(tmp_path):
    tiny_models.write_tiny_model("bert", tmp_path)
    assert measures.reference(tmp_path).is_causal
    edit_config(tmp_path, is_decoder=False)
    assert not measures.reference(tmp_path).is_causal


@pytest.mark.parametrize(
    ("gradients", "gap"),
    [
        ({"w": np.array([0.5, -4.0])}, 0),
        ({"w": np.array([1.5, -4.0])}, 0.25),
        ({"w": np.array([np.nan, -4.0])}, np.inf),
        ({"w": np.array([0.5])}, np.inf),
        ({"v": np.array([0.5, -4.0])}, np.inf),
    ],
)
def test_gradient_that_is_wrong_on_any_rank_is_seen(gradients, gap):
    right = measures.Measures({"the set's loss": 5.0}, {"w": np.array([0.5, -4.0])})
    other_rank = measures.Measures({}, gradients)
    assert measures.largest_difference([copy.deepcopy(right), other_rank], right)[0] == gap


def test_gradient_that_no_rank_holds_is_seen():
    right = measures.Measures({}, {"w": np.ones(1), "v": np.ones(1)})
    found = measures.largest_difference([measures.Measures({}, {"w": np.ones(1)})], right)
    assert found == (np.inf, "the name v")


def misbehave(how):
    if how == "all refuse" or (how == "one refuses" and dist.get_rank()):
        raise RunError("no\nplan")
    if how == "one refuses":
        return None
    if dist.get_rank() and how == "one raises":
        raise KeyError("weight")
    if dist.get_rank() and how == "one dies":
        os._exit(1)
    time.sleep(60)


def test_ranks_tell_refusals_from_crashes_and_hangs_and_carry_on():
    with closing(Ranks(2)) as ranks:
        for how, verdict, detail in [
            ("all refuse", "refused", "no plan"),
            ("one refuses", "crashed", "only some ranks refused: no plan"),
            ("one raises", "crashed", "KeyError: 'weight'"),
            ("one dies", "crashed", "rank 1 died"),
            ("all wait", "hung", "2 rank(s) still ran after 1 s"),
        ]:
            ranks.deadline = 1 if verdict == "hung" else 60
            with pytest.raises(Failure) as caught:
                ranks.call(misbehave, how)
            assert (caught.value.verdict, caught.value.detail) == (verdict, detail)
        ranks.deadline = 60
        assert ranks.call(dist.get_rank) == [0, 1]


def test_dense_family_is_exact_and_has_no_experts_to_shard(tmp_path):
    result = check_family("llama", tmp_path, axes=["DP", "EP"])
    assert result.alone.verdict == "exact" and result.packed and not result.faults
    assert result.axes["DP"].verdict == "exact"
    assert result.axes["EP"].verdict == "refused" and "no experts" in result.axes["EP"].detail


def test_rerun_of_a_few_families_updates_the_table_and_keeps_the_page(tmp_path):
    page, stored = tmp_path / "families.md", tmp_path / "results.json"
    page.write_text(f"# Families\n{tables.START}\nstale\n{tables.END}\nMore.\n")
    axes = {"DP": tables.Outcome("exact"), "TP": tables.Outcome("refused")}
    axes["PP"] = tables.Outcome("WRONG", "1e-2")
    earlier = [
        tables.Result("zeta", tables.Outcome("exact"), axes),
        tables.Result("alpha", tables.Outcome("refused", "model: it is not causal; use another")),
        tables.Result("gpt2", tables.Outcome("crashed", "KeyError")),
    ]
    tables.save_results(stored, {result.family: result for result in earlier})
    command = [sys.executable, SCRIPTS / "families.py", "gpt2", "--jobs", "1"]
    subprocess.run([*command, "--write", page, "--results", stored], check=True)
    lines = page.read_text().splitlines()
    assert lines[:2] == ["# Families", tables.START] and lines[-2:] == [tables.END, "More."]
    assert "2 exact, 1 refused" in lines[2] and "stale" not in lines
    assert lines[-5] == "| `alpha` | refused: it is not causal |  |  |"
    assert lines[-4].startswith("| `gpt2` | exact | yes | DP")
    assert lines[-3] == "| `zeta` | exact | no | DP **PP WRONG** |"
