import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Outermost first. Every other module of the trainer is a part.
LAYERS = [
    ["__init__", "__main__"],
    ["cli"],
    ["commands"],
    ["api"],
    ["build"],
    ["loop", "journal", "machine", "providers"],
    ["job"],
    ["config"],  # the whole recipe, which no part sees
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports(path):
    """Each of the project's names that a file imports, without the leading `heldout.`."""
    package = ".".join(["heldout", *path.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1:] for name in names if name.startswith("heldout."))


def allowed(importer, imported):
    if importer[0] != "trainer":
        return imported[0] == importer[0]
    if imported[0] != "trainer":
        return True
    return DEPTHS.get(imported[1], len(LAYERS)) >= DEPTHS.get(importer[1], len(LAYERS))


def test_imports_run_one_way():
    edges = [
        (path.relative_to(ROOT).with_suffix("").parts, imported)
        for folder in ("trainer", "data", "checkpointing")
        for path in (ROOT / folder).rglob("*.py")
        for imported in imports(path)
    ]
    assert (("trainer", "build"), ["trainer", "loop", "Loop"]) in edges
    assert [edge for edge in edges if not allowed(*edge)] == []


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
