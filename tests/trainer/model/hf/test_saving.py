"""Exports of transformers models, against what `save_pretrained` writes."""

import json

import pytest
import torch
from safetensors.torch import load_file

from heldout.trainer.commands.export import export
from heldout.trainer.model import export as exporting
from tests.runs import changed, tensors, train
from tests.trainer.model.folders import exported, loss_on_set_a, starting_from
from tests.trainer.model.hf.test_stored import write_family, write_mxfp4

pytestmark = pytest.mark.slow
ONE_STEP = {"training": {"train_iters": 1}}


def in_files(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


def loaded_whole(model, folder):
    whole, report = type(model).from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(report.values()), report
    return whole


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "deepseek_v3", "qwen3_vl_moe"])
def test_the_files_hold_what_save_pretrained_would_write(tmp_path, monkeypatch, family):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 10_000)
    model = write_family(tmp_path / "model", family)
    train(values := starting_from(tmp_path / "model", **ONE_STEP, validation=...))
    export(tmp_path / "run", out := tmp_path / "out", None, False, "bfloat16", False)

    trained = {name.removeprefix("model.lm."): t for name, t in tensors(values).items()}
    assert not model.load_state_dict(trained, strict=False).unexpected_keys
    model.bfloat16().save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(in_files(out), in_files(tmp_path / "theirs"), rtol=0, atol=0)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert loaded_whole(model, out).dtype == torch.bfloat16
    config = (out / "config.json").read_text()
    assert json.loads(config)["architectures"] == [type(model).__name__]
    assert "heldout" not in config and "float32" not in config


def test_a_model_that_was_quantized_is_exported_as_a_plain_one(tmp_path):
    write_mxfp4(tmp_path / "model")
    loss = train(starting_from(tmp_path / "model", **ONE_STEP))["a"]["loss"]
    assert loss == loss_on_set_a(exported(tmp_path / "run", tmp_path / "out"))
    assert "quant" not in (tmp_path / "out" / "config.json").read_text()


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_vision_language_model_trained_on_text_keeps_its_vision_weights(tmp_path, family):
    model = write_family(tmp_path / "model", family)
    values = starting_from(tmp_path / "model", **ONE_STEP, optimizer={"weight_decay": 0.1})
    loss = train(values)["a"]["loss"]
    export(tmp_path / "run", tmp_path / "out", None, False, None, False)
    whole = loaded_whole(model, tmp_path / "out")
    assert loss == loss_on_set_a(whole)
    for name, before in model.named_parameters():
        is_text = "language_model" in name or "lm_head" in name
        assert whole.get_parameter(name).equal(before) != is_text, name


def test_an_adapter_of_a_vision_language_model_is_merged_or_loaded_by_peft(tmp_path):
    from peft import PeftModel

    model = write_family(tmp_path / "model", "gemma3")
    values = starting_from(tmp_path / "model", {"lora": {"rank": 2}}, **ONE_STEP)
    result = train(values)["a"]
    assert abs(result["delta"]) > 1e-3
    export(tmp_path / "run", tmp_path / "merged", None, False, None, False)
    export(tmp_path / "run", tmp_path / "adapter", None, False, None, False, adapter=True)
    assert result["loss"] == loss_on_set_a(loaded_whole(model, tmp_path / "merged"))
    assert result["loss"] == loss_on_set_a(PeftModel.from_pretrained(model, tmp_path / "adapter"))

    # A second stage with no adapter reads the same merged weights, a block on each rank.
    first = {"finetune_from": str(tmp_path / "run")}
    second = changed(values, run_dir=tmp_path / "second", model=..., checkpoint=first)
    trained = train(second, ranks=2)["a"]
    assert trained["loss"] - trained["delta"] == pytest.approx(result["loss"], abs=1e-5)
