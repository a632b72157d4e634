import json
import shutil
from pathlib import Path

import pytest

from heldout.trainer import Recipe, Trainer
from tests.runs import records, state

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format1"


def test_a_run_folder_of_format_1_resumes_to_the_stored_curves(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    run = {"run_dir": "run"}
    past = records(run)
    assert (state(run)["format_version"], state(run)["step"]) == (1, 2)

    Trainer(Recipe.load("recipe.yaml")).train()

    assert records(run)[: len(past)] == past  # with their timings, so none was run again
    expected = json.loads(Path("expected.json").read_bytes())
    for record, wanted in zip(records(run), expected, strict=True):
        assert {key: record[key] for key in wanted} == pytest.approx(wanted, abs=1e-4)
