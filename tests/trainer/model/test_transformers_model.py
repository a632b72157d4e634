"""Models that run through transformers."""

import os
import sys

import pytest
import torch

from heldout.trainer import RunError
from heldout.trainer.model.hf import kind
from heldout.trainer.model.hf.model import Shortcuts
from heldout.trainer.model.hf.probe import Findings
from tests.runs import SIZES, assert_same_run, changed, evaluate, records, train
from tests.trainer.model.folders import (
    edit_config,
    exported,
    loss_on_set_a,
    starting_from,
    write_model,
)
from tests.trainer.model.test_pretrained import edit_weights

pytestmark = pytest.mark.slow
THROUGH_TRANSFORMERS = {"implementation": "transformers"}
SMALL = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


def test_a_model_that_is_not_packed_trains_as_it_would_packed(tmp_path, monkeypatch, capfd):
    reference = write_model(folder := tmp_path / "model", "gpt2", **NO_DROPOUT)
    packed = starting_from(folder, training={"train_iters": 2})
    unpacked = changed(packed, run_dir=tmp_path / "unpacked")
    train(packed)
    assert "To stay exact" not in capfd.readouterr().out
    with_no_shortcuts(monkeypatch)
    train(unpacked)
    assert capfd.readouterr().out.count("To stay exact, gpt2 takes one document to a row") == 1
    assert records(unpacked, "validation")[0]["loss"] == loss_on_set_a(reference)
    assert records(unpacked, "validation")[0]["samples"] > records(packed)[0]["samples"]
    for ours, theirs in zip(records(unpacked, "train"), records(packed, "train"), strict=True):
        for key in ("loss", "grad_norm", "tokens"):
            assert ours[key] == pytest.approx(theirs[key], abs=1e-5)


def test_a_resume_keeps_its_validation_rows_if_the_probe_now_finds_otherwise(tmp_path, monkeypatch):
    write_model(folder := tmp_path / "model", "gpt2", **NO_DROPOUT)
    whole = starting_from(folder)
    train(whole)
    stopped = changed(whole, run_dir=tmp_path / "stopped", training={"exit_interval": 2})
    train(stopped)
    with_no_shortcuts(monkeypatch)
    train(stopped)
    assert_same_run(stopped, whole, 1e-5)


def with_no_shortcuts(monkeypatch):
    monkeypatch.setattr(kind, "_probed", lambda *_: Findings(Shortcuts()))


def test_a_tied_model_without_positions_trains_under_fsdp_and_is_exported(tmp_path):
    reference = write_model(folder := tmp_path / "model", "bloom", sizes=SMALL)
    values = starting_from(folder, training={"train_iters": 2})
    result = train(values, ranks=2)["a"]
    assert records(values)[0]["loss"] == loss_on_set_a(reference)
    assert result["delta"] < -0.1
    assert result["loss"] == loss_on_set_a(exported(tmp_path / "run", tmp_path / "out"))


def test_a_checkpoint_remembers_that_a_native_family_ran_through_transformers(tmp_path):
    write_model(folder := tmp_path / "model", "llama", hidden_act="gelu")
    values = starting_from(folder, THROUGH_TRANSFORMERS, training={"train_iters": 1})
    loss = train(values)["a"]["loss"]
    assert evaluate(changed(values, model=...))["a"]["loss"] == pytest.approx(loss, abs=1e-6)
    assert loss == loss_on_set_a(exported(tmp_path / "run", tmp_path / "out"))
    assert "heldout" not in (tmp_path / "out" / "config.json").read_text()


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt2", {"parallelism": {"tp": 2}}, "tp 2 is not possible: gpt2 publishes no tensor"),
        ("gpt2", {"parallelism": {"pp": 2}}, "pp 2 is not possible: gpt2 publishes no pipel"),
        ("gpt2", {"parallelism": {"ep": 2}}, "ep 2 is not possible: the model has no experts"),
        ("gpt2", {"model": {"rope_theta": 5.0}}, "rope_theta: the model's config has no such key"),
        ("bert", {}, "is an encoder"),
        ("vit", {}, "is not a causal language model"),
        ("unheard_of", {}, "cannot build"),
    ],
)
def test_what_transformers_cannot_do_here_is_refused(tmp_path, family, changes, message):
    write_model(folder := tmp_path / "model", "gpt2")
    edit_config(folder, model_type=family)
    with pytest.raises(RunError, match=message):
        evaluate(changed(starting_from(folder), **changes))


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda w: w.pop("transformer.ln_f.bias"), "missing"),
        (lambda w: w.update(score=torch.ones(2)), "unexpected"),
        (lambda w: w.update({"transformer.ln_f.bias": torch.ones(2)}), "mismatched"),
    ],
)
def test_no_tensor_is_left_random_or_unused(tmp_path, edit, problem):
    write_model(folder := tmp_path / "model", "gpt2")
    edit_weights(folder, edit)
    with pytest.raises(RunError, match=f"has {problem} tensors"):
        evaluate(starting_from(folder))


@pytest.mark.parametrize(
    ("family", "layer"),
    [("gpt2", "transformer.h.0.attn"), ("gpt_neox", "gpt_neox.layers.0.attention")],
)
def test_the_causal_masks_that_old_files_store_are_not_weights(tmp_path, family, layer):
    reference = write_model(folder := tmp_path / "model", family)
    masks = {f"{layer}.bias": torch.ones(1, 1, 4, 4), f"{layer}.masked_bias": torch.tensor(-1e4)}
    edit_weights(folder, lambda weights: weights.update(masks))
    assert evaluate(starting_from(folder))["a"]["loss"] == loss_on_set_a(reference)


def test_without_the_extra_the_message_says_what_to_install(tmp_path, monkeypatch):
    write_model(folder := tmp_path / "model", "gpt2")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(RunError, match="needs the transformers extra"):
        evaluate(starting_from(folder))


CODE = """
import os
from transformers import GPT2Config, GPT2LMHeadModel

os.environ["MODEL_CODE_RAN"] = "yes"

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_asked(tmp_path, monkeypatch):
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("MODEL_CODE_RAN", "no")
    reference = write_model(folder := tmp_path / "model", "gpt2")
    (folder / "own.py").write_text(CODE)
    edit_config(
        folder, auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    values = starting_from(folder, training={"train_iters": 1})
    assert evaluate(values)["a"]["loss"] == loss_on_set_a(reference)
    edit_config(folder, model_type="own")
    with pytest.raises(RunError, match=r"set model\.trust_remote_code: true"):
        train(values)
    assert os.environ["MODEL_CODE_RAN"] == "no"

    loss = train(changed(values, model={"trust_remote_code": True}))["a"]["loss"]
    assert os.environ["MODEL_CODE_RAN"] == "yes"
    with pytest.raises(RunError, match="needs code of its own"):
        exported(tmp_path / "run", tmp_path / "out")
    assert loss == loss_on_set_a(exported(tmp_path / "run", tmp_path / "out", trusted=True))
    assert (tmp_path / "out" / "own.py").read_text() == CODE
    assert str(folder) not in (tmp_path / "out" / "config.json").read_text()
