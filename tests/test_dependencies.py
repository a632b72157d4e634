import ast
import runpy
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
LOWEST = runpy.run_path(str(ROOT / "scripts/lowest.py"))
DECLARED = {canonicalize_name(r.name): r for r in map(Requirement, LOWEST["for_users"]())}


def imported(path):
    """The top-level modules that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_dependency_has_a_lower_bound_for_check_lowest_to_install():
    floors = LOWEST["floors"](LOWEST["for_users"]())
    assert {"torch", "mlflow"} <= floors.keys() and len(floors) == len(DECLARED)


@pytest.mark.parametrize("line", ["mlflow", "mlflow<4", "mlflow>3"])
def test_a_dependency_with_no_lowest_version_is_refused(line):
    with pytest.raises(ValueError, match=line):
        LOWEST["floors"]([line])


def test_the_tested_versions_are_within_the_bounds():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    pins = [line.split("==") for line in lines if line and not line.startswith("#")]
    tested = {canonicalize_name(name): version for name, version in pins}
    assert DECLARED.keys() - tested.keys() == set()
    assert [str(r) for name, r in DECLARED.items() if tested[name] not in r.specifier] == []


@pytest.mark.slow
def test_every_imported_package_is_declared():
    modules = {
        module
        for folder in LOWEST["PYPROJECT"]["tool"]["setuptools"]["package-dir"].values()
        for path in (ROOT / folder).rglob("*.py")
        for module in imported(path)
    }
    assert {"torch", "transformers"} <= modules
    providers = packages_distributions()
    undeclared = [
        module
        for module in sorted(modules - sys.stdlib_module_names - {"heldout"})
        # By its own name too, so that the extras need not be installed.
        if DECLARED.keys().isdisjoint(map(canonicalize_name, [module, *providers.get(module, ())]))
    ]
    assert undeclared == []
