"""The manual's commands and Python, run as written, with a tiny model in place of the hub's."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch

from tests.runs import records, save, texts, tiny, train, write_texts
from tests.test_docs import ROOT, blocks
from tests.trainer.command import heldout

DOCS = ROOT / "docs"


@pytest.mark.slow
def test_the_first_run_works_from_its_recipe_to_its_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(tiny(tmp_path / "base", model={"max_position_embeddings": 512}))
    assert heldout("export", "base/run", "tiny") == 0
    for name in ("mine-train", "mine-heldout", "news"):
        write_texts(f"{name}.jsonl", texts(20, seed=name))
    Path("code.jsonl").write_text(json.dumps({"content": "x = 1"}))

    def offline(text):
        return re.sub("HuggingFaceTB/SmolLM2-135M|openai-community/gpt2", "tiny", text)

    Path("mine.yaml").write_text(offline(blocks(DOCS / "first-run.md", "yaml")[0]))
    page = offline((DOCS / "first-run.md").read_text("utf-8"))
    commands = re.findall(r"(?:^|\| `)heldout ([^`\n]+)", page, re.M)
    assert len(commands) == 11
    for command in commands:
        assert heldout(*shlex.split(command)) == 0, command
    assert "slower" in Path("runs/mine/report.html").read_text("utf-8")
    assert Path("my-model/model.safetensors").exists()


def test_the_api_example_prints_the_sets_loss(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    values = tiny(tmp_path)
    values["validation"]["sets"] = {"wiki": "a.jsonl"}
    save(values, "recipe.yaml")
    exec(blocks(DOCS / "api.md", "python")[0], {})
    assert float(capsys.readouterr().out.split()[-1]) == records(values)[-1]["loss"]


def test_the_search_example_halves_until_it_fits():
    def model(inputs):
        if len(inputs) > 40:
            raise torch.OutOfMemoryError
        return inputs

    names = {"model": model, "inputs": torch.ones(128, requires_grad=True)}
    exec(blocks(DOCS / "memory.md", "python")[0], names)
    assert names["size"] == 32
