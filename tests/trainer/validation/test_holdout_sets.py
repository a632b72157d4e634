"""A training source's held-out part, as a set of the run."""

import pyarrow.parquet as pq
import pytest

from heldout.trainer import Recipe, RunError
from tests.runs import (
    assert_same_run,
    changed,
    evaluate,
    records,
    save,
    texts,
    tiny,
    train,
    write_texts,
)

pytestmark = pytest.mark.slow

DOCUMENTS = [f"{number} {text}" for number, text in enumerate(texts(40))]


def holding_out(folder, **changes):
    source = {"path": write_texts(folder / "all.jsonl", DOCUMENTS), "holdout": 0.25}
    return changed(tiny(folder, counts=(), data={"train": source}), **changes)


def test_a_run_with_a_holdout_is_the_run_on_files_split_that_way(tmp_path):
    values = holding_out(tmp_path, checkpoint={"keep_best": "holdout"})
    result = train(values)["holdout"]
    scored = pq.read_table(tmp_path / "run/documents/validation-step-00000000.parquet")
    held = [DOCUMENTS[line - 1] for line in sorted(scored["line"].to_pylist())]
    assert result["documents"] == len(set(held)) == 10

    rest = write_texts(tmp_path / "rest.jsonl", [d for d in DOCUMENTS if d not in held])
    sets = {"holdout": write_texts(tmp_path / "held.jsonl", held)}
    split = changed(values, run_dir=tmp_path / "b", data={"train": rest}, validation={"sets": sets})
    train(split)
    assert [r["loss"] for r in records(values)] == [r["loss"] for r in records(split)]
    again = evaluate(values)["holdout"]
    assert (again["loss"], again["delta"]) == (result["loss"], result["delta"])


def test_each_source_of_a_blend_has_its_own_on_any_layout(tmp_path):
    blend = {
        "one": {"path": write_texts(tmp_path / "one.jsonl", DOCUMENTS[:20]), "holdout": 3},
        "two": {"path": write_texts(tmp_path / "two.jsonl", DOCUMENTS[20:]), "holdout": 0.2},
    }
    alone = holding_out(
        tmp_path, data={"train": blend}, validation={"groups": {"all": ["holdout/*"]}}
    )
    train(alone)
    sizes = {r["set"]: r["documents"] for r in records(alone, "validation")}
    assert sizes == {"holdout/one": 3, "holdout/two": 4}
    values = changed(alone, run_dir=tmp_path / "b", training={"exit_interval": 2})
    train(values, 3)
    train(changed(values, parallelism={"pp": 2}), 2)
    assert_same_run(values, alone, 1e-5)


def test_a_resume_cannot_train_on_what_was_held_out(tmp_path):
    values = holding_out(tmp_path, training={"exit_interval": 2})
    train(values)
    values["data"]["train"]["holdout"] = 0.1
    with pytest.raises(RunError, match=r"data\.train: .* with another holdout"):
        train(values)


def test_only_training_data_is_held_out(tmp_path):
    recipe = save(tiny(tmp_path), tmp_path / "recipe.yaml")
    with pytest.raises(RunError, match=r"^validation\.sets\.a: holdout applies to data\.train"):
        Recipe.load(recipe, ["validation.sets.a.holdout=0.1"])
