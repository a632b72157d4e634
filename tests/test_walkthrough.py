"""The manual's commands and Python, run as written, with a tiny model in place of the hub's."""

import io
import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch

from heldout.trainer import Recipe
from tests.runs import records, save, texts, tiny, train, write_texts
from tests.test_docs import ROOT, blocks
from tests.trainer.command import heldout

DOCS = ROOT / "docs"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A model folder with a chat template."""
    folder = tmp_path_factory.mktemp("stand-in")
    train(tiny(folder, model={"max_position_embeddings": 512, "num_hidden_layers": 1}))
    assert heldout("export", folder / "run", folder / "model") == 0
    (folder / "model/chat_template.jinja").write_text(TEMPLATE)
    return folder / "model"


@pytest.fixture
def walkthrough(stand_in, tmp_path, monkeypatch):
    """Gives a function that reads a page, in a folder that has the shipped recipes.

    The page's files are renamed and the recipes' are not, so its overrides must reach every one.
    """
    monkeypatch.chdir(tmp_path)

    def offline(path):
        return re.sub("HuggingFaceTB/SmolLM2-135M(-Instruct)?", str(stand_in), path.read_text())

    Path("recipes").mkdir()
    for recipe in ROOT.glob("recipes/*.yaml"):
        Path("recipes", recipe.name).write_text(offline(recipe))
    return lambda name: Page(re.sub(r"([\w-]+\.jsonl)", r"my-\1", offline(DOCS / name)))


class Page:
    """The shell commands of a walkthrough, and the overrides that its tables offer."""

    def __init__(self, text):
        mine = re.search(r"^mine=\((.*?)\)", text, re.M | re.S)
        self.mine = shlex.split(mine[1]) if mine else []
        text = text.replace("\\\n", "").replace('"${mine[@]}"', shlex.join(self.mine))
        lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.S)).splitlines()
        self.lines = [shlex.split(line) for line in lines]
        self.cells = [shlex.split(cell) for cell in re.findall(r"^\|.*?\| `([^`]+)`", text, re.M)]
        self.commands = [words[1:] for words in self.lines if words[0] == "heldout"]


def run(commands, *overrides):
    """Runs the commands, with the overrides added to those that read a recipe."""
    for words in commands:
        assert heldout(*words, *overrides * (words[0] in ("check", "train"))) == 0, words


def write_records(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.slow
def test_an_instruct_model_is_tuned_exported_and_talked_to(walkthrough, monkeypatch, capsys):
    page = walkthrough("fine-tuning.md")
    turns = (("user", "Say b."), ("assistant", "b"))
    chats = [[{"role": r, "content": f"{c} {n}"} for r, c in turns] for n in range(40)]
    write_records("my-chats.jsonl", ({"messages": chat} for chat in chats))
    choices = {"text": ["ice", "steam"], "label": ["A", "B"]}
    question = {"question": "Which is cold?", "choices": choices, "answerKey": "A"}
    write_records("my-arc-easy.jsonl", [question] * 3)
    for overrides in page.cells:
        Recipe.load("recipes/fine-tuning.yaml", [*page.mine, *overrides]).check_for_training()

    assert [words[0] for words in page.commands] == ["check", "train", "export"]
    run(page.commands, *page.cells[0])  # the benchmark's local copy
    last = {r["set"]: r for r in records({"run_dir": "runs/fine-tuning"}) if "set" in r}
    assert last.keys() == {"holdout", "arc_easy/acc", "arc_easy/acc_norm", "samples/1"}
    assert last["holdout"]["delta"] < 0

    _, script, folder = page.lines[-1]
    monkeypatch.setattr("sys.argv", [script, folder])
    prompt = Recipe.load("recipes/fine-tuning.yaml").validation.samples.prompts[0]
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{prompt}\n"))
    capsys.readouterr()
    runpy.run_path(str(ROOT / script))
    sample = last["samples/1"]["text"][:-3]  # its last character may be cut short
    assert sample and capsys.readouterr().out.startswith(sample)


@pytest.mark.slow
def test_a_steered_trunk_is_cooled_down_in_a_branch(walkthrough):
    page = walkthrough("continued-pretraining.md")
    for name in ("new", "new-valid", "old", "old-valid", "curated"):
        write_texts(f"my-{name}.jsonl", texts(12, seed=name))
    run(page.commands, "data.seq_len=16")
    trunk, branch = (records({"run_dir": f"runs/{name}"}) for name in ("trunk", "cool-down"))
    assert branch[: len(trunk)] == trunk
    steps = [record for record in branch if record["kind"] == "train"]
    falling = [1e-4 * left / 16 for left in range(16, 0, -1)]
    assert [record["lr"] for record in steps[4:]] == pytest.approx([1e-4] * 44 + falling)
    steered = [record["weight"] for record in trunk if record["kind"] == "steering"][-1]
    assert steps[48]["sources"]["old"]["weight"] == pytest.approx(steered) != 0.1
    assert Path("my-domain-model/model.safetensors").exists()

    variants = [words for words in page.cells if "=" in words[0]]
    assert len(variants) == 4
    for number, overrides in enumerate(variants):
        command = ["check", "recipes/cool-down.yaml", f"run_dir=runs/{number}", *page.mine]
        run([command], "data.seq_len=16", *overrides)


@pytest.mark.slow
def test_a_small_model_is_trained_from_nothing_resumed_and_used(walkthrough):
    """`test_torchrun.py` has the launcher and the kill. Here one process stops and resumes."""
    page = walkthrough("first-run.md")
    for name in ("prose", "code", "news"):
        write_texts(f"my-{name}.jsonl", texts(30, seed=name))
    short = ("data.seq_len=16", "training.train_iters=4")
    launches = [words[2:] for words in page.lines if "scripts/launch.sh" in words]
    assert launches[0] == [*launches[1], "&"]
    run([["train", *launches[1]]], *short, "training.exit_interval=2")
    run(page.commands, *short)
    run([["train", *launches[1]]], *short)
    scored = {
        (r["step"], r["set"]) for r in records({"run_dir": "runs/from-scratch"}, "validation")
    }
    assert scored == {(step, f"holdout/{name}") for step in (0, 4) for name in ("prose", "code")}

    uses = [words[1:] for words in page.cells if words[0] == "heldout"]
    assert len(uses) == 6
    run(uses, *short)
    assert "slower" in Path("runs/from-scratch/report.html").read_text("utf-8")
    assert Path("my-small-model/model.safetensors").exists()


@pytest.mark.slow
def test_two_models_are_compared_on_the_users_own_sets(walkthrough, capsys):
    (command,) = walkthrough("compare.md").commands
    for name, count in (("code", 5), ("wiki", 3)):
        write_texts(f"my-{name}.jsonl", texts(count, seed=name))
    capsys.readouterr()
    assert heldout(*command, "--json") == 0
    found = map(json.loads, capsys.readouterr().out.splitlines())
    rows = [(r["set"], r["documents"], r["difference"]) for r in found]
    assert rows == [("code", 5, 0), ("wiki", 3, 0)]  # both models are the stand-in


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
