"""Runs that a released version began, and stopped half-way, end as they would have ended."""

import json
import shutil
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import pytest
import torch

from heldout.data.rows import buckets
from heldout.data.tokens import fingerprints
from heldout.trainer import Recipe, Trainer
from heldout.trainer.setup.released import Precedent
from tests.ranks import run_ranks
from tests.runs import curves, records, state
from tests.trainer.command import heldout
from tests.trainer.saving.events import said

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parent / "fixtures" / "released"
RANKS = {"text": 1, "blend": 2, "experts": 1, "misread": 1, "program": 2}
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


def test_a_released_run_keeps_its_order_where_a_new_one_would_use_buckets(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "text", tmp_path / "text"))
    monkeypatch.setattr(buckets, "BUCKET_DOCUMENTS", 8)
    monkeypatch.setattr(buckets, "RUN", 1)
    monkeypatch.setattr(fingerprints, "_LARGE_DOCUMENTS", 0)
    for _ in range(2):  # the second time from a checkpoint of this version
        assert heldout("train", "recipe.yaml", "training.exit_interval=2") == 0
        assert said(capsys).count("A new run would shuffle data.train in another order") == 1
    expected = map(json.loads, Path("expected.jsonl").read_text().splitlines())
    for record, wanted in zip(curves(RUN), expected, strict=True):
        assert_holds(record, wanted, (wanted["kind"], wanted["step"], wanted.get("set")))


def test_a_run_that_a_new_one_would_not_repeat_says_so_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "misread", tmp_path / "misread"))
    for _ in range(2):  # the second time from a checkpoint of this version
        assert heldout("train", "recipe.yaml", "training.exit_interval=2") == 0
        before, warning = said(capsys).split("This run began under an earlier heldout")
        assert "validation.tasks" not in before + warning  # a newer key that is unused is no change
        for part in ("data.train.notes", "sets.sharegpt", "LongRoPE"):
            assert part in warning and part not in before
    expected = [json.loads(line) for line in Path("expected.jsonl").read_text().splitlines()]
    assert records(RUN)[-1]["loss"] == pytest.approx(expected[-1]["loss"], abs=1e-5)
    scored = Trainer(Recipe.load("recipe.yaml")).evaluate()["sharegpt"]
    assert scored["delta"] == pytest.approx(expected[-1]["delta"], abs=1e-5)

    capsys.readouterr()
    assert heldout("train", "recipe.yaml", "run_dir=next", "checkpoint.finetune_from=run") == 0
    assert "earlier heldout" not in said(capsys)
    assert records({"run_dir": "next"})[0]["fingerprint"] != expected[0]["fingerprint"]


def test_a_released_run_still_ignores_its_loader_s_further_tensors():
    batch = {"input_ids": torch.arange(4)[None], "completion_mask": torch.tensor([[0, 0, 1, 1]])}
    batch["token_type_ids"] = torch.ones(1, 4, dtype=torch.int64)
    old, new = (Precedent(n).batch_reader(SimpleNamespace(config={})) for n in (1, 3))
    assert (old(batch).targets.tolist(), old(batch).extra_names()) == ([[1, 2, 3]], set())
    assert (new(batch).targets.tolist(), new(batch).extra_names()) == (
        [[-100, 2, 3]],
        {"token_type_ids"},
    )


def test_a_released_mixture_of_experts_goes_on_under_the_new_axes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "experts", tmp_path / "experts"))
    run_ranks(2, _train, ["parallelism.cp=2", "parallelism.ep=2"])
    expected = map(json.loads, Path("expected.jsonl").read_text().splitlines())
    for record, wanted in zip(curves(RUN), expected, strict=True):
        wanted.pop("micro_batch_size", None)
        assert_holds(record, wanted, (wanted["kind"], wanted["step"], wanted.get("set")))
        assert "aux" not in record
