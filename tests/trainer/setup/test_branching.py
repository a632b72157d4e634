"""Branches, kept checkpoints, and run folders that are copied or moved."""

import shutil
from pathlib import Path

import pytest
import torch

from heldout.checkpointing.errors import CheckpointError
from heldout.trainer import Recipe, RunError
from heldout.trainer.recipe.yaml_text import as_yaml, read_recipe
from heldout.trainer.saving.saver import Saver
from heldout.trainer.tracking.lineage import Lineage
from heldout.trainer.validation.documents import DocumentStore
from tests.runs import (
    assert_same_run,
    changed,
    curves,
    evaluate,
    records,
    save,
    state,
    tensors,
    texts,
    tiny,
    train,
    write_texts,
)
from tests.trainer.command import heldout
from tests.trainer.saving.events import said, saved_steps

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def branch(parent, run_dir, step=4, **changes):
    point = f"{parent['run_dir']}/checkpoints/step-{step:08d}"
    return changed(changed(parent, run_dir=run_dir, checkpoint={"branch_from": point}), **changes)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    values = tiny(
        tmp_path_factory.mktemp("parent"),
        training={"train_iters": 8},
        validation={"eval_iters": 1, "groups": {"all": ["a", "b"]}},
        checkpoint={"keep_every": 4, "keep_last": 1, "save_interval": 3},
    )
    train(values)
    return values


def test_keep_every_saves_its_steps_and_keeps_them_when_it_is_removed(tmp_path):
    keep = {"keep_every": 4, "keep_last": 1, "save_interval": 3}
    values = tiny(tmp_path, training={"train_iters": 10}, validation=..., checkpoint=keep)
    train(values)
    assert saved_steps(values) == [0, 4, 8, 10]
    train(changed(values, training={"train_iters": 13}, checkpoint={"keep_every": None}))
    assert saved_steps(values) == [0, 4, 8, 13]


@pytest.mark.parametrize("step", [0, 4])
def test_a_branch_with_nothing_changed_is_its_parent_bit_for_bit(parent, tmp_path, step):
    before, values = contents(parent["run_dir"]), branch(parent, tmp_path / "branch", step)
    train(values)
    assert contents(parent["run_dir"]) == before
    assert_same_run(values, parent)
    assert state(values) == state(parent)
    torch.testing.assert_close(
        *(tensors(v, "optimizer.") for v in (values, parent)), rtol=0, atol=0
    )
    ours, theirs = (DocumentStore(Path(v["run_dir"])).folder for v in (values, parent))
    assert sorted(contents(ours).values()) == sorted(contents(theirs).values())
    assert [b.step for b in Lineage.read(tmp_path / "branch").branches] == [step]


def test_a_branch_needs_its_parent_only_to_begin(parent, tmp_path):
    copy = changed(parent, run_dir=shutil.copytree(parent["run_dir"], tmp_path / "copy"))
    values = branch(copy, tmp_path / "branch")
    train(changed(values, training={"exit_interval": 5}))
    shutil.rmtree(copy["run_dir"])
    train(values)
    assert_same_run(values, parent)


def test_a_branch_that_dies_before_its_first_save_begins_again(parent, tmp_path, monkeypatch):
    values = branch(parent, tmp_path / "branch")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Saver, "save", lambda *_: 1 / 0)
        train(values)
    train(values)
    assert_same_run(values, parent)


def test_a_cool_down_is_the_run_that_planned_it_from_the_start(tmp_path):
    other = write_texts(tmp_path / "other.jsonl", texts(30, seed=5))
    trunk = tiny(tmp_path, optimizer={"schedule": "constant"}, checkpoint={"keep_every": 4})
    train(changed(trunk, training={"train_iters": 6}))

    def cooled(weight):
        sources = {"train": trunk["data"]["train"], "other": other}
        weights = {"train": 1, "other": weight}
        return {
            "data": {"train": {n: {"path": p, "weight": weights[n]} for n, p in sources.items()}},
            "training": {"train_iters": 8},
            "optimizer": {"schedule": "wsd", "decay_iters": 4},
        }

    values = branch(trunk, tmp_path / "branch", **cooled(3))
    planned = changed(trunk, run_dir=tmp_path / "planned", **cooled({0: 0, 4: 3}))
    train(changed(values, model=..., data={"tokenizer": ...}))
    train(planned)
    torch.testing.assert_close(tensors(values), tensors(planned), rtol=0, atol=0)
    assert [r for r in curves(values) if r["step"] > 4] == [
        r for r in curves(planned) if r["step"] > 4
    ]
    rates = [record["lr"] for record in records(values, "train")]
    assert rates == pytest.approx([0.01] * 5 + [0.0075, 0.005, 0.0025])


def test_a_branch_has_its_own_copy_of_the_best_checkpoint(tmp_path, capsys):
    """The rate is far too high, so step 0 stays the best."""
    keep = {"keep_best": "a", "keep_last": 1}
    trunk = tiny(tmp_path, optimizer={"lr": 30, "schedule": "constant"}, checkpoint=keep)
    train(trunk)
    values = branch(trunk, tmp_path / "branch", training={"train_iters": 6})
    train(values)
    assert saved_steps(values) == [0, 6]
    shutil.rmtree(Path(trunk["run_dir"], "checkpoints/step-00000000"))
    assert heldout("export", values["run_dir"], tmp_path / "out", "--best") == 0
    train(late := changed(values, run_dir=tmp_path / "late"))
    assert "keep_best starts again" in said(capsys) and state(late)["best"]["step"] == 6


def test_a_branch_of_a_branch_lists_both_points_and_can_be_scored_first(parent, tmp_path):
    first = branch(parent, tmp_path / "first")
    train(first)
    second = branch(first, tmp_path / "second", 8, training={"train_iters": 9})
    whole = {"eval_iters": None}
    assert (
        evaluate(changed(second, validation=whole))["a"]["delta"]
        == evaluate(changed(parent, validation=whole))["a"]["delta"]
    )
    train(second)
    assert [b.step for b in Lineage.read(tmp_path / "second").branches] == [4, 8]


@pytest.mark.parametrize("where", ["its parent", "another run"])
def test_a_branch_into_a_folder_that_holds_a_run_is_refused(parent, tmp_path, where):
    run_dir = parent["run_dir"]
    if where == "another run":
        run_dir = shutil.copytree(run_dir, tmp_path / "another")
    before = contents(run_dir)
    with pytest.raises(RunError, match="give the branch a new run_dir"):
        train(branch(parent, run_dir, training={"train_iters": 12}))
    assert contents(run_dir) == before


def test_a_pruned_step_and_a_decay_that_began_earlier_are_pointed_out(parent, tmp_path, capsys):
    with pytest.raises(CheckpointError, match="the run has step-00000008, step-00000004"):
        train(branch(parent, tmp_path / "branch", 3))
    train(branch(parent, tmp_path / "right", optimizer={"schedule": "wsd", "decay_iters": 4}))
    assert "warning" not in said(capsys)
    train(branch(parent, tmp_path / "branch", optimizer={"schedule": "wsd", "decay_iters": 8}))
    assert "step 5 has a rate of 0.005, not 0.01" in said(capsys)


def test_a_branch_that_would_change_its_past_is_refused(parent, tmp_path):
    with pytest.raises(RunError, match=r"its past: seed \(was 0, now 1\)"):
        train(branch(parent, tmp_path / "branch", seed=1))
    assert not (tmp_path / "branch/metrics.jsonl").exists()


@pytest.mark.parametrize("parallelism", [{}, {"tp": 2}, {"pp": 2}])
def test_a_branch_may_have_another_layout(parent, tmp_path, parallelism):
    values = branch(parent, tmp_path / "branch", parallelism=parallelism)
    train(values, ranks=2)
    assert_same_run(values, parent, tolerance=1e-5)


@pytest.mark.parametrize(
    "recipe", ["recipe.yaml", "mine.yaml", "checkpoints/step-00000002/recipe.yaml"]
)
@pytest.mark.parametrize("move", [shutil.copytree, shutil.move])
def test_a_recipe_in_a_copied_or_moved_run_resumes_that_folder(tmp_path, monkeypatch, move, recipe):
    monkeypatch.chdir(tmp_path)
    values = tiny(tmp_path, run_dir="run", training={"exit_interval": 2})
    train(values)
    save(values, "run/mine.yaml")
    move("run", "copy")
    before = contents("run")
    assert heldout("train", f"copy/{recipe}") == 0
    assert state({"run_dir": "copy"})["step"] == 4
    assert contents("run") == before and Path("run").exists() == (move is shutil.copytree)


def test_a_released_run_is_followed_too_and_an_edited_run_dir_is_obeyed(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/released/text", tmp_path / "text"))
    shutil.move("run", "moved")
    assert Recipe.load("moved/recipe.yaml").run_dir == Path("moved")
    assert Recipe.load("moved/recipe.yaml", ["run_dir=other"]).run_dir == Path("other")
    Path("moved/recipe.yaml").write_text(
        as_yaml(read_recipe(Path("recipe.yaml")) | {"run_dir": "b"})
    )
    assert Recipe.load("moved/recipe.yaml").run_dir == Path("b")
