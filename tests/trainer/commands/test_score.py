"""`heldout score` on runs that have ended."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from heldout.checkpointing.lock import lock_scoring
from heldout.trainer import Recipe, Trainer
from heldout.trainer.errors import RunError
from heldout.trainer.setup import planning, run_scorer, weight_scorer
from heldout.trainer.setup.origin_scorer import OriginScorer
from heldout.trainer.setup.score_book import ScoreBook
from heldout.trainer.tracking.scores import read_scores
from heldout.trainer.validation.score_folder import ScoreFolder
from tests.checkpointing.saving import flip_bit
from tests.ranks import run_ranks
from tests.runs import changed, curves, evaluate, save, texts, tiny, train, write_texts
from tests.trainer.command import heldout
from tests.trainer.commands.scoring import (
    KEPT,
    assert_as_if_there,
    history,
    pair,
    places,
    printed,
    score,
    with_deferred,
)


def adding(whole, name="late"):
    return f"validation.sets.{name}={whole['validation']['sets']['late']['path']}"


def checkpoint(values, step):
    return Path(values["run_dir"], "checkpoints", f"step-{step:08d}")


@pytest.fixture
def runs(tmp_path):
    whole, values = pair(tmp_path)
    train(values)
    return whole, values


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


@pytest.mark.parametrize(
    ("late", "changes", "steps"),
    [
        ({}, {"checkpoint": {"save_interval": 2, "keep_last": 1}}, [0, 4]),
        ({"eval_iters": 1}, {"validation": {"eval_global_batch_size": 5}}, None),
        ({"eval_iters": 1, "eval_window": "fixed"}, {}, None),
        ({"max_regression": 0.5}, {}, None),
        ({"eval_interval": 3}, {"checkpoint": KEPT | {"save_interval": 1}}, [0, 3, 4]),
        ({}, {"validation": {"eval_at_step_zero": False}}, [2, 4]),
    ],
    ids=["step 0 pruned", "rolling", "fixed", "budget", "own interval", "no baseline"],
)
def test_a_deferred_set_changes_no_training_and_is_scored_later(tmp_path, late, changes, steps):
    whole, without = pair(tmp_path, late, **changes)
    deferred = with_deferred(whole, tmp_path / "deferred")
    path = Path(whole["validation"]["sets"]["late"]["path"])
    hidden = path.rename(tmp_path / "elsewhere")
    train(without), train(deferred)
    assert curves(deferred) == curves(without)
    hidden.rename(path)
    assert heldout("score", deferred["run_dir"]) == 0
    assert_as_if_there(deferred, whole, steps=steps)


def test_a_run_whose_sets_are_all_deferred_has_a_baseline(tmp_path, capsys):
    whole, _ = pair(tmp_path, counts=())
    deferred = with_deferred(whole, tmp_path / "deferred")
    train(deferred)
    assert "warning" not in capsys.readouterr().out
    score(deferred)
    assert_as_if_there(deferred, whole)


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


def test_a_group_with_a_deferred_member_is_left_to_the_scorer(tmp_path):
    whole, _ = pair(tmp_path, validation={"groups": {"all": ["*"], "own": ["a", "b"]}})
    deferred = with_deferred(whole, tmp_path / "deferred")
    train(deferred)
    assert (list(history(deferred, "own")), history(deferred, "all")) == ([0, 2, 4], {})
    score(deferred)
    assert_as_if_there(deferred, whole, "all")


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


def test_a_deferred_set_that_awaits_its_files_or_its_scores_is_named(tmp_path, capsys):
    whole, _ = pair(tmp_path)
    values = with_deferred(whole, tmp_path / "deferred")
    hidden = (tmp_path / "late.jsonl").rename(tmp_path / "elsewhere")
    train(values)
    assert "warning: validation.sets.late: no file matches" in capsys.readouterr().out
    report = Path(values["run_dir"], "report.html")
    assert "not yet scored by <code>heldout score</code>: <bdi>late" in report.read_text()
    hidden.rename(tmp_path / "late.jsonl")
    score(values)
    assert "not yet scored" not in report.read_text()
    assert evaluate(values)["late"]["delta"] == pytest.approx(history(whole, "late")[4]["delta"])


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


def test_a_group_goes_on_when_a_resume_defers_a_new_member(tmp_path):
    changes = {"validation": {"groups": {"all": ["*"]}}, "training": {"exit_interval": 2}}
    whole, values = pair(tmp_path, **changes)
    train(whole), train(values)
    train(resumed := with_deferred(whole, values["run_dir"]))
    score(resumed)
    assert history(values, "all")[4]["loss"] == pytest.approx(history(whole, "all")[4]["loss"])


def test_a_mistake_in_a_deferred_group_stops_training_from_starting(tmp_path):
    whole, _ = pair(tmp_path)
    values = with_deferred(whole, tmp_path / "deferred")
    with pytest.raises(RunError, match='no set matches "typo"'):
        train(changed(values, validation={"groups": {"g": ["late", "typo"]}}))


def test_a_name_that_the_trainer_takes_for_other_contents_loses_its_scores(tmp_path, capsys):
    whole, values = pair(tmp_path, training={"exit_interval": 2})
    train(values)
    heldout("score", values["run_dir"], f"validation.sets.late={values['data']['train']}")
    train(changed(whole, run_dir=values["run_dir"]))
    assert "late: `heldout score` scored other contents" in capsys.readouterr().out
    assert list(history(values, "late")) == [4]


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


def test_a_trainers_set_whose_file_has_changed_is_left_out(runs, capsys):
    whole, values = runs
    write_texts(values["validation"]["sets"]["a"], texts(4, seed="other"))
    assert heldout("score", values["run_dir"], adding(whole)) == 0
    assert "a is left out" in capsys.readouterr().out
    assert {r["set"] for r in read_scores(Path(values["run_dir"]))} == {"late"}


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


@pytest.mark.parametrize(
    ("late", "changes", "key"),
    [
        ({}, {"checkpoint": {"keep_best": "late"}}, "checkpoint.keep_best"),
        ({}, {"validation": {"early_stopping": {"set": "late"}}}, "early_stopping"),
        ({}, {"checkpoint": {"keep_best": "g"}, "validation": {"groups": {"g": ["l*"]}}}, "best"),
        ({"split_by": "kind"}, {"checkpoint": {"keep_best": "late/x"}}, "keep_best"),
        ({"max_regression": 1}, {"validation": {"stop_on_regression": True}}, "stop_on_regression"),
        ({"max_regression": 1}, {"checkpoint": {"keep_best": "a"}}, "max_regression, with check"),
        ({"max_regression": 1, "protected_by": "train"}, {}, "late.protected_by"),
    ],
)
def test_no_rule_may_depend_on_a_deferred_set(tmp_path, late, changes, key):
    values = tiny(tmp_path, **changes)
    values["validation"]["sets"]["late"] = {"path": "late.jsonl", "deferred": True, **late}
    with pytest.raises(RunError, match=f"{key}.*: late is deferred"):
        Trainer(Recipe.model_validate(values)).train()


def test_eval_and_check_read_a_deferred_set(tmp_path, capsys):
    whole, _ = pair(tmp_path)
    deferred = with_deferred(whole, whole["run_dir"])
    assert evaluate(deferred)["late"]["loss"] == pytest.approx(history(whole, "late")[4]["loss"])
    assert heldout("check", save(deferred, tmp_path / "recipe.yaml")) == 0
    assert "0.00%  `heldout score` takes" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"tp": 2}, {"pp": 2}], ids=["dp", "tp", "pp"])
def test_any_layout_scores_the_same(tmp_path, layout):
    whole, values = pair(tmp_path, checkpoint={"save_interval": 2, "keep_last": 2})
    train(values)
    made = run_ranks(2, score, changed(whole, run_dir=values["run_dir"], parallelism=layout))
    assert made[0] == made[1] == read_scores(Path(values["run_dir"]))
    assert_as_if_there(values, whole)
