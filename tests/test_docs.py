"""The recipe reference, the shipped recipes and the manual's examples, against the real loader."""

import json
import re
import subprocess
import sys
from pathlib import Path
from runpy import run_path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from heldout.trainer import Recipe
from heldout.trainer.recipe.yaml_text import read_recipe
from tests.runs import save
from tests.trainer.command import heldout
from tests.trainer.recipe.test_recipe import BASE, RECIPES


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(text, id=f"{page.name}-{number}")
    for page in PAGES
    for number, text in enumerate(blocks(page, "ya?ml"))
]
SCHEMA = Draft202012Validator(json.loads((ROOT / "docs/recipe.schema.json").read_bytes()))


def test_the_reference_and_the_schema_are_current():
    for path, content in run_path(str(ROOT / "scripts/recipe_reference.py"))["files"]().items():
        assert path.read_text("utf-8") == content, "run scripts/recipe_reference.py"
    Draft202012Validator.check_schema(SCHEMA.schema)


@pytest.mark.parametrize("text", [*EXAMPLES, *RECIPES])
def test_the_loader_and_the_schema_accept_each_example_and_spelling(tmp_path, text):
    (tmp_path / "example.yaml").write_text(text, encoding="utf-8")
    values = read_recipe(tmp_path / "example.yaml")
    values["data"] = {"seq_len": 8} | values.get("data", {})
    SCHEMA.validate(values)
    SCHEMA.validate(Recipe.model_validate(values).resolved())


@pytest.mark.parametrize(
    "text",
    [
        "optimizer: {lr: fast}",
        "optimiser: {}",
        "training: {backoff_factor: 1}",
        "validation: {sets: {a: {path: a, eval_iter: 1}}}",
        "validation: {sets: {a: {text_field: body}}}",
    ],
)
def test_the_schema_catches_mistakes(text):
    assert not SCHEMA.is_valid(YAML(typ="safe", pure=True).load(BASE + text))


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_a_shipped_recipe_can_train_and_has_a_baseline(path):
    recipe = Recipe.load(path)
    SCHEMA.validate(read_recipe(path))
    if path.name != "compare.yaml":  # which has only sets
        recipe.check_for_training()
        assert recipe.validation.eval_at_step_zero
    assert recipe.validation.sets or recipe.held_out()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"), [("1b", "1,235,814,400"), ("8b", "8,030,261,248"), ("70b", "70,553,706,496")]
)
def test_a_llama_recipe_passes_the_check_with_llamas_size(name, size, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    no_download = "data.tokenizer=bytes"
    assert heldout("check", f"recipes/llama-{name}.yaml", no_download, "--world-size", 8) == 0
    assert f"Model: {size} parameters" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/llama-*.yaml")), ids=lambda p: p.name)
def test_a_llama_recipe_fits_the_cards_that_its_header_names(path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    command = re.search(r"heldout (check .*)", path.read_text("utf-8"))[1].split()
    assert command[1] == f"recipes/{path.name}"
    assert heldout(*command, "data.tokenizer=bytes") == 0
    assert "That fits in" in capsys.readouterr().out


@pytest.mark.slow
def test_the_simulation_of_a_large_job_agrees_with_the_estimate(tmp_path):
    values = read_recipe(ROOT / "recipes/llama-70b-512-gpus.yaml")
    values["model"]["num_hidden_layers"] = 8  # two on each stage
    values["training"]["global_batch_size"] = 64
    command = [sys.executable, "scripts/simulate_scale.py", f"{save(values, tmp_path / 'r')}:512"]
    table = subprocess.check_output(command, cwd=ROOT, text=True, timeout=400)
    rows = re.findall(r"\| r \| (\d+) \|.* s \| (\S+) GB \| (\S+) GB", table)
    assert [rank for rank, _, _ in rows] == ["0", "256", "511"]
    for _, simulated, estimated in rows:
        assert float(estimated) == pytest.approx(float(simulated), rel=0.15)


def test_every_key_that_the_migration_tables_recommend_exists():
    sections = {name: field.annotation for name, field in Recipe.model_fields.items()}
    page = (ROOT / "docs/migrating.md").read_text("utf-8")
    keys = re.findall(rf"`({'|'.join(sections)})\.(\w+)", page)
    assert len(keys) > 40
    assert [key for key in keys if key[1] not in sections[key[0]].model_fields] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_path_in_the_source_that_the_manual_names_exists():
    pattern = r"`((?:trainer|data|checkpointing|tests|scripts)/[\w/]*(?:\.py|\.sh|/))[` ]"
    paths = {path for page in PAGES for path in re.findall(pattern, page.read_text("utf-8"))}
    assert "trainer/loop.py" in paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
