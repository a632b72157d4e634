"""`heldout score` on runs that have ended."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from heldout.checkpointing.lock import lock_scoring
from heldout.trainer import Recipe, Trainer
from heldout.trainer.setup import planning, run_scorer, weight_scorer
from heldout.trainer.setup.origin_scorer import OriginScorer
from heldout.trainer.tracking.scores import read_scores
from tests.ranks import run_ranks
from tests.runs import changed, curves, texts, tiny, train, write_texts
from tests.trainer.command import heldout
from tests.trainer.commands.scoring import (
    KEPT,
    adding,
    assert_as_if_there,
    checkpoint,
    history,
    pair,
    places,
    printed,
    score,
    with_deferred,
)

pytestmark = pytest.mark.slow


def test_an_added_set_gets_what_it_would_have_had_and_nothing_is_scored_twice(runs, capfd):
    whole, values = runs
    before = curves(values)
    capfd.readouterr()
    assert heldout("score", values["run_dir"], adding(whole), "--json") == 0
    made = printed(capfd)
    assert places(made) == [(0, "late"), (2, "late"), (4, "late")]
    assert made == read_scores(Path(values["run_dir"]))
    assert_as_if_there(values, whole)
    assert curves(values) == before
    assert "late" in Path(values["run_dir"], "report.html").read_text()

    assert heldout("score", values["run_dir"], adding(whole), "--json") == 0
    out, err = capfd.readouterr()
    assert out == "" and "has its scores already" in err


def test_the_model_is_built_and_the_sets_are_opened_once(runs):
    whole, values = runs
    with (
        mock.patch.object(weight_scorer, "start_engine", wraps=weight_scorer.start_engine) as built,
        mock.patch.object(planning, "file_sets", wraps=planning.file_sets) as opened,
    ):
        assert len(score(changed(whole, run_dir=values["run_dir"]))) == 3
    assert (built.call_count, opened.call_count) == (1, 1)


def test_the_trainers_sets_are_scored_at_kept_steps_between_its_rounds(tmp_path):
    groups = {"groups": {"both": ["a", "b"]}}
    values = tiny(tmp_path, checkpoint=KEPT | {"save_interval": 1}, validation=groups)
    every = changed(values, run_dir=tmp_path / "every", validation={"eval_interval": 1})
    train(values), train(every)
    assert places(score(values)) == [(s, name) for s in (1, 3) for name in ("a", "b", "both")]
    for name in ("a", "both"):
        for step in (1, 3):
            ours, theirs = history(values, name)[step], history(every, name)[step]
            assert (ours["loss"], ours["delta"]) == pytest.approx((theirs["loss"], theirs["delta"]))


@pytest.mark.parametrize("deferring", [False, True])
def test_an_added_set_joins_only_an_added_group(tmp_path, deferring):
    changes = {"validation": {"groups": {"all": ["*"]}}, "checkpoint": KEPT | {"save_interval": 1}}
    whole, values = pair(tmp_path, **changes)
    values = with_deferred(whole, values["run_dir"]) if deferring else values
    train(values)
    added = adding(whole, "extra"), "validation.groups.new=['*']"
    assert heldout("score", values["run_dir"], *added) == 0
    for group, documents in (("all", 10 + 9 * deferring), ("new", 19 + 9 * deferring)):
        assert [record["documents"] for record in history(values, group).values()] == [
            documents
        ] * 5


def test_a_checkpoints_sets_share_a_table_though_they_are_stored_in_turn(runs, capsys):
    whole, values = runs
    capsys.readouterr()
    with mock.patch.object(run_scorer, "in_chunks", lambda sets, rows: [[s] for s in sets]):
        assert heldout("score", values["run_dir"], adding(whole), adding(whole, "again")) == 0
    out = capsys.readouterr().out
    assert (out.count("Validation at step"), out.count("corrected for 2 comparisons")) == (3, 2)


def test_a_test_set_is_scored_at_the_end_of_a_finished_run_only(tmp_path):
    values = tiny(tmp_path, checkpoint=KEPT, training={"exit_interval": 2})
    tested = changed(values, validation={"test": write_texts(tmp_path / "t.jsonl", texts(5, 3))})
    train(values)
    assert score(tested) == []
    train(values)
    assert places(score(tested)) == [(4, "test")]
    whole = changed(tested, run_dir=tmp_path / "whole", training={"exit_interval": None})
    train(whole)
    assert_as_if_there(values, whole, "test")


@pytest.mark.parametrize("first_stage_has_it", [False, True])
def test_changes_are_from_the_first_stages_origin(tmp_path, monkeypatch, first_stage_has_it):
    first_whole, first = pair(tmp_path / "first", checkpoint={"keep_every": 4})
    train(first)
    stage = {"finetune_from": first["run_dir"], **KEPT}
    whole, _ = pair(tmp_path, checkpoint=stage, validation={"baseline_from": first["run_dir"]})
    deferred = with_deferred(whole, tmp_path / "deferred")
    train(deferred)
    if first_stage_has_it:
        assert heldout("score", first["run_dir"], adding(whole, "renamed")) == 0
        monkeypatch.setattr(OriginScorer, "__call__", None)  # its stored scores must serve
    score(deferred)
    assert_as_if_there(deferred, whole)
    assert history(deferred, "late")[0]["delta"] == pytest.approx(
        history(first_whole, "late")[4]["delta"], abs=1e-5
    )


def test_another_test_set_is_refused(tmp_path, capsys):
    values = tiny(tmp_path, validation={"test": write_texts(tmp_path / "t.jsonl", texts(5, 3))})
    train(values)
    assert heldout("score", values["run_dir"], f"validation.test={values['data']['train']}") == 1
    assert "validation.test: the run scored other samples" in capsys.readouterr().err


def test_your_own_module_is_scored_from_python(tmp_path, capsys):
    def trainer(values):
        torch.manual_seed(0)
        module = torch.nn.Sequential(torch.nn.Embedding(259, 8), torch.nn.Linear(8, 259))
        return Trainer(Recipe.model_validate(changed(values, model=...)), model=module)

    whole, _ = pair(tmp_path, checkpoint={"keep_every": 2})
    shutil.rmtree(whole["run_dir"])
    values = with_deferred(whole, tmp_path / "deferred")
    trainer(whole).train(), trainer(values).train()
    assert heldout("score", values["run_dir"]) == 1
    assert "Trainer(...).score()" in capsys.readouterr().err
    trainer(values).score()
    assert_as_if_there(values, whole)
    trainer(changed(values, run_dir=tmp_path / "other", checkpoint=...)).train()
    assert "needs your module's first weights" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.seq_len=8", "data.seq_len (was 16, now 8)"),
        ("run_dir=elsewhere", "run_dir: the scores go into the run"),
        ("validation.baseline_from=gpt2", "only training can change"),
        ("validation.sets.a={late}", "validation.sets.a: the run scored other samples"),
        ("validation.sets.a.eval_iters=1", "validation.sets.a: the run scored other samples"),
        ("data.train={{path: {late}, holdout: 2}}", "did not hold these documents out"),
        ("validation.sets.c=missing.jsonl", "no file matches"),
        ("validation.groups.g=[typo]", 'no set matches "typo"'),
        ("validation.sets=null", "no set to score"),
    ],
)
def test_a_mistake_is_named_and_adds_nothing(runs, capsys, override, message):
    whole, values = runs
    override = override.format(late=whole["validation"]["sets"]["late"]["path"])
    assert heldout("score", values["run_dir"], override) == 1
    assert message in capsys.readouterr().err
    assert read_scores(Path(values["run_dir"])) == []


def test_only_a_run_is_scored_and_by_one_scorer_at_a_time(runs, tmp_path, capsys):
    _, values = runs
    for folder, message in [
        (tmp_path / "no", "is this a run_dir"),
        (checkpoint(values, 2), "eval"),
    ]:
        assert heldout("score", folder) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "no").exists()
    with lock_scoring(Path(values["run_dir"], "scores")):
        assert heldout("score", values["run_dir"]) == 1
    assert "already being scored" in capsys.readouterr().err


@pytest.mark.parametrize("layout", [{}, {"tp": 2}, {"pp": 2}], ids=["dp", "tp", "pp"])
def test_any_layout_scores_the_same(tmp_path, layout):
    whole, values = pair(tmp_path, checkpoint={"save_interval": 2, "keep_last": 2})
    train(values)
    made = run_ranks(2, score, changed(whole, run_dir=values["run_dir"], parallelism=layout))
    assert made[0] == made[1] == read_scores(Path(values["run_dir"]))
    assert_as_if_there(values, whole)


@pytest.mark.parametrize("later", [b"", b'{"kind": "train", "step": 4}\n'])
def test_a_run_is_scored_and_reported_after_a_power_cut_before_it_is_resumed(
    tmp_path, later, capfd
):
    whole, values = pair(tmp_path)
    train(changed(values, training={"exit_interval": 2}))
    run_dir, lost = Path(values["run_dir"]), b'{"kind": "tr' + bytes(300) + b'ns": 64}\n'
    synced = (run_dir / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run_dir / "metrics.jsonl").write_bytes(b"".join([*synced, lost, later]))
    (run_dir / "report.html").unlink()
    assert heldout("score", run_dir, adding(whole)) == 0
    assert places(read_scores(run_dir)) == [(0, "late"), (2, "late")]
    assert "late" in (run_dir / "report.html").read_text()
    assert f"metrics.jsonl:{len(synced) + 1}: left out" in capfd.readouterr().out

    # No power cut reaches the lines that a checkpoint rests on.
    (run_dir / "metrics.jsonl").write_bytes(b"".join([*synced[:-1], lost, synced[-1], later]))
    assert heldout("report", run_dir) != 0
    assert f"metrics.jsonl:{len(synced)}: not a metrics record" in capfd.readouterr().err
