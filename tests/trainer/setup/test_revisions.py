"""A run reads the Hub at the commits that it began with."""

import json

import pytest

from heldout.trainer.commands.export import export
from tests.runs import assert_same_run, changed, evaluate, texts, train
from tests.trainer.model.folders import exported, loss_on_set_a, starting_from, write_model

pytestmark = pytest.mark.slow


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_resume_and_an_export_outlive_a_push(tmp_path, hub, family):
    write_model(tmp_path / "old", family)
    write_model(tmp_path / "new", family, rms_norm_eps=0.1, intermediate_size=8)
    local = starting_from(tmp_path / "old", {"lora": True})
    train(local)
    commit = hub.push("org/model", files_in(tmp_path / "old"), "v1")
    hub.push("org/model", files_in(tmp_path / "new"))
    hub.push("datasets/org/set", {"a.jsonl": (tmp_path / "train.jsonl").read_bytes()})
    values = changed(
        local,
        run_dir=tmp_path / "hub",
        model={"from_pretrained": "org/model", "revision": "v1"},
        data={"train": "hf://datasets/org/set/*.jsonl"},
        training={"exit_interval": 2},
    )
    train(values)

    hub.push("org/model", files_in(tmp_path / "new"), "v1")
    hub.push("datasets/org/set", {"a.jsonl": json.dumps({"text": texts(1)[0]})})
    loss = train(values)["a"]["loss"]
    assert_same_run(values, local)
    hub.go_offline()
    assert evaluate(values)["a"]["loss"] == loss
    assert loss == loss_on_set_a(exported(tmp_path / "hub", tmp_path / "out"))
    export(tmp_path / "hub", tmp_path / "adapter", None, False, None, False, adapter=True)
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/model", commit)
