"""Prints a pin for each lower bound in pyproject.toml. --verify checks that those are installed."""

import re
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

PYPROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))


def for_users():
    """The core requirements, and those of every extra but `dev`."""
    project = PYPROJECT["project"]
    extras = [listed for name, listed in project["optional-dependencies"].items() if name != "dev"]
    return [line for listed in (project["dependencies"], *extras) for line in listed]


def floors(requirements):
    """Each package's lower bound. Read by hand, because a new venv has no `packaging`."""
    found = {}
    for line in requirements:
        if not (match := re.fullmatch(r"([\w.-]+)>=([\d.]+)(,[^;]+)?", line)):
            raise ValueError(f'pyproject.toml: write "{line}" as name>=version')
        found[match[1]] = match[2]
    return found


def main():
    lowest = floors([*PYPROJECT["build-system"]["requires"], *for_users()])
    if "--verify" not in sys.argv:
        print(*(f"{name}=={floor}" for name, floor in lowest.items()), sep="\n")
        return
    from packaging.specifiers import Specifier

    for name, floor in lowest.items():
        if version(name) not in Specifier(f"=={floor}"):
            sys.exit(f"{name} is {version(name)}, not {floor}; delete {sys.prefix} and run again")


if __name__ == "__main__":
    main()
