"""Runs to score afterwards, and the runs that they must then equal."""

import json
from pathlib import Path

import numpy as np
import pytest

from heldout.trainer import Recipe, Trainer
from heldout.trainer.tracking.scores import read_history
from heldout.trainer.validation.documents import RunDocuments
from tests.runs import changed, texts, tiny, train, write_texts

KEPT = {"save_interval": 2, "keep_last": None}


def pair(folder, late=None, **changes):
    """Returns a run that has the set `late` from the start, trained, and the same one without."""
    without = tiny(folder, **{"checkpoint": KEPT} | changes)
    path = write_texts(Path(folder, "late.jsonl"), texts(9, seed="late"))
    sets = without["validation"]["sets"] | {"late": {"path": path, **(late or {})}}
    whole = changed(without, run_dir=Path(folder, "whole"), validation={"sets": sets})
    train(whole)
    return whole, without


def with_deferred(whole, run_dir):
    sets = whole["validation"]["sets"]
    sets = sets | {"late": sets["late"] | {"deferred": True}}
    return changed(whole, run_dir=str(run_dir), validation={"sets": sets})


def adding(whole, name="late"):
    return f"validation.sets.{name}={whole['validation']['sets']['late']['path']}"


def checkpoint(values, step):
    return Path(values["run_dir"], "checkpoints", f"step-{step:08d}")


def score(values, **options):
    return Trainer(Recipe.model_validate(values)).score(**options)


def printed(capfd):
    return [json.loads(line) for line in capfd.readouterr().out.splitlines()]


def places(records):
    return [(record["step"], record["set"]) for record in records]


def history(values, name):
    return {r["step"]: r for r in read_history(Path(values["run_dir"])) if r.get("set") == name}


def assert_as_if_there(values, whole, name="late", steps=None):
    """The set has the records, documents, baseline and excerpts that it has in `whole`."""
    ours, theirs = history(values, name), history(whole, name)
    assert list(ours) == (steps or list(theirs))
    for step, record in ours.items():
        for key, value in theirs[step].items():
            expected = pytest.approx(value, rel=1e-5, abs=1e-5) if type(value) is float else value
            assert key == "seconds" or record[key] == expected, (step, key)
    if record["kind"] == "group":
        return
    stores = [RunDocuments(Path(run["run_dir"])) for run in (values, whole)]
    kind = "test" if record["kind"] == "test" else "validation"
    rounds = [[store.read(kind, step)[name] for store in stores] for step in ours]
    if record["delta"] is not None:
        rounds.append([store.baseline()[name] for store in stores])
    for our, their in rounds:
        assert (our.fingerprint, our.files, our.lines) == (
            their.fingerprint,
            their.files,
            their.lines,
        )
        assert our.scores.document.tolist() == their.scores.document.tolist()
        np.testing.assert_allclose(our.scores.nats, their.scores.nats, rtol=1e-5)
    first = [(record["fingerprint"], 0)]
    assert stores[0].excerpts(first) == stores[1].excerpts(first) != {}
