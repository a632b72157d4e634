"""The shape of the source: which folder may import which, and what a reader can rely on."""

import ast
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each package's folders and loose modules. One may import only those on later lines, so no cycle
# can form. Those on one line know nothing of each other.
ORDER = {
    "trainer": [
        ["__init__", "__main__"],
        ["cli"],
        ["commands"],
        ["api"],
        ["setup"],
        ["recipe", "loop", "report"],  # so no part can see the whole recipe
        ["saving"],
        ["training", "validation"],
        ["tasks"],
        ["inference"],
        ["engine"],
        ["model"],
        ["parallel"],
        ["devices", "tracking"],
        ["state", "torch_internals"],
        ["errors"],
    ],
    "data": [
        ["__init__"],
        ["holdout"],
        ["leaks"],
        ["rows"],
        ["tokens"],
        ["reading"],
        ["config"],
        ["schema", "errors"],
    ],
}
LEVEL = {
    (package, name): level
    for package, lines in ORDER.items()
    for level, names in enumerate(lines)
    for name in names
}
SOURCE = [path for package in (*ORDER, "checkpointing") for path in (ROOT / package).rglob("*.py")]


def parts(path):
    return path.relative_to(ROOT).with_suffix("").parts


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports(path):
    """Each of the project's names that a file imports, without the leading `heldout.`."""
    package = ".".join(["heldout", *parts(path)[:-1]])
    for node in nodes(path):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (tuple(name.split(".")[1:]) for name in names if name.startswith("heldout."))


def allowed(importer, imported):
    if importer[0] != imported[0]:
        return importer[0] == "trainer"
    if importer[0] not in ORDER or importer[:2] == imported[:2]:
        return True
    # A name that is no module comes from the package's __init__, which is above everything.
    return LEVEL.get(imported[:2], 0) > LEVEL[importer[:2]]


def test_every_folder_and_loose_module_has_a_place_in_the_order():
    assert {parts(path)[:2] for path in SOURCE if parts(path)[0] in ORDER} == set(LEVEL)


def test_imports_run_one_way():
    edges = [(parts(path), imported) for path in SOURCE for imported in imports(path)]
    assert (("trainer", "setup", "run"), ("trainer", "loop", "Loop")) in edges
    assert [edge for edge in edges if not allowed(*edge)] == []


@pytest.mark.parametrize(
    ("importer", "imported"),
    [
        ("trainer.parallel.sharding", "trainer.model.decoder"),
        ("trainer.training.step", "trainer.validation.rounds"),
        ("trainer.loop", "trainer.recipe.recipe"),
        ("trainer.engine.loss", "trainer.Recipe"),
        ("data.reading.files", "data.tokens.cache"),
        ("data.rows.batch", "trainer.errors"),
        ("checkpointing.store", "data.errors"),
    ],
)
def test_the_order_forbids(importer, imported):
    assert not allowed(tuple(importer.split(".")), tuple(imported.split(".")))


@pytest.mark.parametrize("package", ORDER)
def test_a_package_has_few_loose_modules(package):
    assert len(list((ROOT / package).glob("*.py"))) <= 8


@pytest.mark.slow
def test_no_two_classes_share_a_name():
    names = Counter(n.name for path in SOURCE for n in nodes(path) if isinstance(n, ast.ClassDef))
    assert names["Layout"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_the_tests_mirror_the_source_folders():
    def folders(paths, root):
        return {path.parent.relative_to(root) for path in paths}

    tests = ROOT / "tests"
    mirrors = folders(tests.glob("*/**/test_*.py"), tests) - {Path("fuzz")}
    assert mirrors == folders(SOURCE, ROOT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--help"], "validation sets"),
        (["train", str(ROOT / "recipes/forgetting.yaml"), "optimizer.lr=fast"], "optimizer.lr"),
    ],
)
def test_help_and_a_recipe_error_do_not_wait_for_torch(arguments, said):
    command = [sys.executable, "-X", "importtime", "-m", "heldout.trainer", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert said in done.stdout + done.stderr
    assert "pydantic" in loaded and "torch" not in loaded
