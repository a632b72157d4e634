"""Runs that a released version began, and stopped half-way, end as they would have ended."""

import json
import shutil
from pathlib import Path
from runpy import run_path

import pytest

from heldout.trainer import Recipe, Trainer
from tests.ranks import run_ranks
from tests.runs import curves, records, state

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parent / "fixtures" / "released"
RANKS = {"text": 1, "blend": 2, "experts": 1, "program": 2}
RUN = {"run_dir": "run"}


def _train(overrides):
    if Path("program.py").exists():
        run_path("program.py")["train"](overrides)
    else:
        Trainer(Recipe.load("recipe.yaml", overrides)).train()


def finish(name, overrides=()):
    run_ranks(RANKS[name], _train, overrides)


def assert_holds(record, expected, where):
    """A later version may add fields. Another processor rounds differently."""
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_holds(record[key], value, (*where, key))
        elif isinstance(value, float):
            assert record[key] == pytest.approx(value, rel=1e-5, abs=1e-5), (*where, key)
        else:
            assert record[key] == value, (*where, key)


@pytest.mark.parametrize("name", RANKS)
def test_a_released_run_finishes_with_the_records_it_would_have_had(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / name, tmp_path / name))
    past = records(RUN)
    assert state(RUN)["step"] == 4

    finish(name)

    assert state(RUN)["step"] == 8
    assert records(RUN)[: len(past)] == past  # with their timings, so none was run again
    expected = map(json.loads, Path("expected.jsonl").read_text().splitlines())
    for record, wanted in zip(curves(RUN), expected, strict=True):
        assert_holds(record, wanted, (wanted["kind"], wanted["step"], wanted.get("set")))
