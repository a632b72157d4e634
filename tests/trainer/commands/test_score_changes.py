"""`heldout score` on a run that is resumed, branched or damaged, or whose sets change."""

import shutil
from pathlib import Path
from unittest import mock

import pytest

from heldout.trainer.setup.score_book import ScoreBook
from heldout.trainer.tracking.scores import read_scores
from heldout.trainer.validation.documents import DocumentStore
from heldout.trainer.validation.score_folder import ScoreFolder
from tests.checkpointing.saving import flip_bit
from tests.runs import changed, evaluate, texts, tiny, train, write_texts
from tests.trainer.command import heldout
from tests.trainer.commands.scoring import (
    adding,
    assert_as_if_there,
    checkpoint,
    history,
    pair,
    places,
    score,
    with_deferred,
)

pytestmark = pytest.mark.slow


def test_a_branch_inherits_the_scores_up_to_its_step(runs, tmp_path):
    whole, values = runs
    heldout("score", values["run_dir"], adding(whole))
    branch = changed(
        with_deferred(whole, tmp_path / "branch"),
        checkpoint={"branch_from": str(checkpoint(values, 2))},
    )
    train(branch)
    shutil.rmtree(values["run_dir"])
    assert places(score(branch)) == [(4, "late")]
    assert_as_if_there(branch, whole)


@pytest.mark.parametrize("how", ["deleted", "damaged", "all deleted"])
def test_a_resume_that_goes_back_drops_the_scores_of_what_it_undid(tmp_path, how):
    whole, _ = pair(tmp_path)
    values = with_deferred(whole, tmp_path / "deferred")
    train(values), score(values)
    if how == "damaged":
        flip_bit(checkpoint(values, 4) / "state.json")
    else:
        shutil.rmtree(checkpoint(values, 4) if how == "deleted" else checkpoint(values, 4).parent)
    faster = changed(values, optimizer={"lr": 0.05})
    train(faster)
    kept = [0, 2] * (how != "all deleted")
    assert list(history(values, "late")) == kept
    assert len(list(Path(values["run_dir"], "scores/documents").glob("validation-*"))) == len(kept)
    newest = score(faster)[-1]
    assert newest["loss"] == pytest.approx(evaluate(faster)["late"]["loss"], abs=1e-5)
    assert abs(newest["loss"] - history(whole, "late")[4]["loss"]) > 1e-3


def test_weights_that_are_undone_while_they_are_scored_leave_no_score(tmp_path, monkeypatch):
    whole, _ = pair(tmp_path)
    values = with_deferred(whole, tmp_path / "deferred")
    train(values)
    store = ScoreBook.store

    def overtaken(book, kind, state, *rest):
        if state.step == 4:
            shutil.rmtree(checkpoint(values, 4))
            train(changed(values, optimizer={"lr": 0.05}))
        return store(book, kind, state, *rest)

    monkeypatch.setattr(ScoreBook, "store", overtaken)
    assert places(score(values)) == [(0, "late"), (2, "late")]
    assert list(history(values, "late")) == [0, 2]


@pytest.mark.parametrize("written", [b"", b'{"kind": "valid'])
def test_a_scorer_that_dies_while_storing_goes_on_where_it_was(runs, monkeypatch, written):
    whole, values = runs
    added, append = changed(whole, run_dir=values["run_dir"]), ScoreFolder.append

    def dies(folder, records):
        if records[0]["step"] == 2:
            with (folder.path / "metrics.jsonl").open("ab") as file:
                file.write(written)
            raise KeyboardInterrupt
        append(folder, records)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ScoreFolder, "append", dies)
        score(added)
    assert places(score(added)) == [(2, "late"), (4, "late")]
    assert_as_if_there(values, whole)


def test_a_damaged_checkpoint_is_named_and_the_others_are_scored(runs, capsys):
    whole, values = runs
    flip_bit(checkpoint(values, 2) / "tensors-00000.safetensors")
    assert heldout("score", values["run_dir"], adding(whole)) == 0
    assert "warning: Step 2 is not scored" in capsys.readouterr().out
    assert_as_if_there(values, whole, steps=[0, 4])


def test_new_contents_replace_an_added_sets_scores(runs, capsys):
    whole, values = runs
    heldout("score", values["run_dir"], adding(whole))
    shutil.rmtree(checkpoint(values, 2))
    write_texts(whole["validation"]["sets"]["late"]["path"], texts(4, seed="other"))
    assert heldout("score", values["run_dir"], adding(whole)) == 0
    assert "late has changed" in capsys.readouterr().out
    assert {s: r["documents"] for s, r in history(values, "late").items()} == {0: 4, 4: 4}
    (aside,) = Path(values["run_dir"]).glob("set-aside/*/scores")
    earlier = [DocumentStore(aside).read("validation", step)["late"] for step in (0, 4)]
    assert [len(scored.scores) for scored in earlier] == [9, 9]


def test_a_window_that_was_scored_is_nobodys_baseline_for_the_whole_set(tmp_path):
    whole, values = pair(tmp_path, training={"exit_interval": 2})
    train(whole), train(values)
    sets = whole["validation"]["sets"]
    window = sets | {"late": sets["late"] | {"eval_iters": 1, "eval_window": "fixed"}}
    quick = score(changed(values, validation={"sets": window, "eval_global_batch_size": 8}))
    assert 0 < quick[-1]["paired_documents"] < 9
    resumed = changed(whole, run_dir=values["run_dir"])
    assert train(resumed)["late"]["paired_documents"] == 9
    assert places(score(resumed)) == [(0, "late"), (2, "late")]
    deltas = [
        [record["delta"] for record in history(run, "late").values()] for run in (values, whole)
    ]
    assert deltas[0] == pytest.approx(deltas[1], abs=1e-5)


def test_scores_made_while_the_origin_was_away_get_their_changes_later(tmp_path):
    first = tiny(tmp_path / "first")
    train(first)
    origin, groups = checkpoint(first, 4), {"all": ["*"]}
    whole, _ = pair(tmp_path, validation={"baseline_from": str(origin), "groups": groups})
    values = with_deferred(whole, tmp_path / "deferred")
    train(values)
    away = origin.rename(tmp_path / "away")
    assert {record["delta"] for record in score(values)} == {None}
    away.rename(origin)
    with mock.patch("heldout.trainer.setup.run_scorer.WeightScorer", None):  # nothing is rescored
        assert len(score(values)) == 6
    assert_as_if_there(values, whole)
    assert_as_if_there(values, whole, "all")
    assert score(values) == []


def test_a_name_that_the_trainer_takes_for_other_contents_loses_its_scores(tmp_path, capsys):
    whole, values = pair(tmp_path, training={"exit_interval": 2})
    train(values)
    heldout("score", values["run_dir"], f"validation.sets.late={values['data']['train']}")
    train(changed(whole, run_dir=values["run_dir"]))
    assert "late: `heldout score` scored other contents" in capsys.readouterr().out
    assert list(history(values, "late")) == [4]


def test_a_trainers_set_whose_file_has_changed_is_left_out(runs, capsys):
    whole, values = runs
    write_texts(values["validation"]["sets"]["a"], texts(4, seed="other"))
    assert heldout("score", values["run_dir"], adding(whole)) == 0
    assert "a is left out" in capsys.readouterr().out
    assert {r["set"] for r in read_scores(Path(values["run_dir"]))} == {"late"}
