"""Makes `scripts/families.py` and its modules importable, here and on the ranks that it starts."""

# ruff: noqa: E402
import sys
from pathlib import Path

import tests.ranks  # noqa: F401  (sets up the fork server that the script's ranks come from too)

SCRIPTS = Path(__file__).parents[1] / "scripts"
sys.path.append(str(SCRIPTS))

import family_measures as measures
import family_table as tables
import tiny_models
from families import Checker, check_family
from family_ranks import Failure, Ranks

__all__ = ["Checker", "Failure", "Ranks", "check_family", "measures", "tables", "tiny_models"]
