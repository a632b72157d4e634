import gzip
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from heldout.trainer import Recipe
from tests.ranks import run_ranks
from tests.runs import changed, curves, records, save, texts, tiny, write_texts
from tests.trainer.command import heldout

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run, and its recipe's file."""
    folder = tmp_path_factory.mktemp("cli")
    values = tiny(folder, checkpoint={"save_interval": 2})
    recipe = save(values, folder / "recipe.yaml")
    assert heldout("train", recipe) == 0
    return values, recipe


def output(capfd, *arguments):
    capfd.readouterr()
    assert heldout(*arguments) == 0
    return capfd.readouterr().out


def scores(found):
    return [(r["set"], r["step"], r["tokens"], pytest.approx(r["loss"], abs=1e-5)) for r in found]


def test_the_saved_recipe_repeats_the_run_and_shows_each_step_and_round(run, tmp_path, capfd):
    values, _ = run
    out = output(capfd, "train", Path(values["run_dir"], "recipe.yaml"), f"run_dir={tmp_path}")
    assert curves(changed(values, run_dir=tmp_path)) == curves(values)
    assert re.findall(r"^step (\d)/4  loss .* tokens/s", out, re.M) == list("1234")
    assert re.findall(r"Validation at step (\d)", out) == list("024")
    assert re.search(r"Time spent on validation [\d.]+%, data [\d.]+%, saving [\d.]+%", out)
    assert "\x1b" not in out and f"Report: {tmp_path / 'report.html'}" in out


@pytest.mark.parametrize(
    ("arguments", "step"),
    [
        ("{recipe}", 4),
        ("run_dir={run}", 4),
        ("--checkpoint {run}", 4),
        ("--checkpoint {run}/checkpoints/step-00000002", 2),
        ("{recipe} --checkpoint {run}/checkpoints/step-00000002 training=null", 2),
    ],
)
def test_eval_prints_only_the_runs_own_results_and_changes_nothing(run, capfd, arguments, step):
    values, recipe = run

    def files():
        return {path: path.stat().st_mtime_ns for path in Path(values["run_dir"]).rglob("*")}

    before, words = files(), arguments.format(recipe=recipe, run=values["run_dir"]).split()
    found = list(map(json.loads, output(capfd, "eval", *words, "--json").splitlines()))
    logged = [record for record in records(values, "validation") if record["step"] == step]
    assert scores(found) == [(r["set"], r["step"], r["tokens"], r["loss"]) for r in logged]
    assert [r["delta"] for r in found] == pytest.approx([r["delta"] for r in logged], abs=1e-5)
    assert files() == before


def test_eval_scores_a_pretrained_model_from_overrides_alone(run, tmp_path, capfd):
    values, _ = run
    assert heldout("export", values["run_dir"], tmp_path / "model") == 0
    out = output(
        capfd,
        "eval",
        f"model.from_pretrained={tmp_path / 'model'}",
        "data.seq_len=16",
        f"validation.sets.mine={values['validation']['sets']['a']}",
    )
    [shown] = re.findall(r"^mine +(\S+)", out, re.M)
    assert float(shown) == pytest.approx(records(values, name="a")[-1]["loss"], abs=6e-5)  # rounded


def to_file(path, *arguments):
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    status = heldout(*arguments)
    sys.stdout.flush()
    return status


def test_one_rank_speaks_and_eval_keeps_the_runs_windows_on_another_layout(tmp_path, capfd):
    values = tiny(
        tmp_path,
        training={"global_batch_size": ..., "per_device_batch_size": 1.5, "train_iters": 1},
        validation={"eval_iters": 1, "eval_window": "fixed", "eval_per_device_batch_size": 0.5},
    )
    recipe, run_dir = save(values, tmp_path / "recipe.yaml"), values["run_dir"]
    assert run_ranks(2, to_file, tmp_path / "log", "train", recipe) == [0, 0]
    assert (tmp_path / "log").read_text().count("Validation at step 1") == 1
    run_ranks(2, to_file, tmp_path / "json", "eval", recipe, "--json")
    alone = output(capfd, "eval", "--checkpoint", run_dir, "--json")
    logged = [(r["set"], 1, r["tokens"], r["loss"]) for r in records(values, "validation")[-2:]]
    for out in (alone, (tmp_path / "json").read_text()):
        assert scores(map(json.loads, out.splitlines())) == logged


def test_check_gives_the_plan_the_sizes_and_the_leaks_and_starts_no_run(tmp_path, capfd):
    values = tiny(tmp_path, training={"micro_batch_size": 1})
    recipe = save(values, tmp_path / "recipe.yaml")
    sets = values["validation"]["sets"]
    write_texts(sets["a"], ["x" * 15] * 3)
    write_texts(sets["b"], ["y" * 15])
    write_texts(values["data"]["train"], ["z" * 15] * 16)
    out = output(capfd, "check", recipe, "--world-size", 4)
    assert "global batch 8 on 4 replica(s), micro-batch 1, 2 micro-step(s)" in out
    # Of 108 forward passes, 4 steps × 8 samples × 3 are training's, and 3 rounds × 3 are a's.
    assert re.search(r"train +16 +256 +88\.89% +trains for 2 epochs", out)
    assert re.search(r"a +3 +48 +8\.33% +3 round\(s\) of 3 of its 3 samples", out)
    assert "No validation document occurs in the training data" in out

    write_texts(sets["b"], ["z" * 14, "z" * 15])
    [leak] = re.findall("Leak: .*", output(capfd, "check", recipe))
    assert "1 of the 2 documents of b" in leak and leak.endswith("b.jsonl:2")
    assert not Path(values["run_dir"]).exists()


def test_prepare_fills_the_cache_behind_a_progress_bar(tmp_path, capfd, monkeypatch):
    values = tiny(tmp_path, data={"cache_dir": str(tmp_path / "cache")})
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress((tmp_path / "b.jsonl").read_bytes()))
    values["validation"]["sets"]["b"] += ".gz"
    recipe = save(values, tmp_path / "recipe.yaml")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    out = output(capfd, "prepare", recipe)
    assert re.search(r"data\.train .*━.* MB/s", out)
    tokens = sum(len(text.encode()) + 1 for text in texts(7, seed="a"))
    assert f"validation.sets.a: 7 documents, {tokens} tokens" in out

    cached = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("tokens.bin")}
    assert "━" not in output(capfd, "prepare", recipe)
    assert heldout("train", recipe, "training.train_iters=1") == 0
    assert len(cached) == 3
    assert {p: p.stat().st_mtime_ns for p in (tmp_path / "cache").rglob("tokens.bin")} == cached


def test_report_compares_runs_and_sync_fills_a_dashboard_afterwards(run, tmp_path, capfd):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    values, _ = run
    copy = shutil.copytree(values["run_dir"], tmp_path / "second-run")
    assert output(capfd, "report", copy, values["run_dir"]).strip() == str(copy / "report.html")
    assert "second-run" in (copy / "report.html").read_text()
    assert "tensorboard" in output(capfd, "sync", copy, "logging.tensorboard=true")
    points = EventAccumulator(str(copy / "tensorboard")).Reload().Scalars("validation/a/loss")
    assert [p.value for p in points] == pytest.approx(
        [r["loss"] for r in records(values, name="a")]
    )


def test_demo_trains_on_text_that_shares_nothing_with_its_three_sets(tmp_path, capfd):
    tiny_model = ["model.hidden_size=12", "model.intermediate_size=8", "model.num_hidden_layers=1"]
    short = ["training.train_iters=2", "validation.eval_iters=1", "logging.tensorboard=false"]
    output(capfd, "demo", "--folder", tmp_path, *tiny_model, *short)
    rounds = records({"run_dir": tmp_path}, "validation")
    assert [r["set"] for r in rounds] == ["python", "prose", "c++"] * 2
    assert {r["total_documents"] for r in rounds} == {60}
    assert Recipe.load(tmp_path / "demo.yaml").training.train_iters == 400
    assert "No validation document occurs" in output(capfd, "check", tmp_path / "demo.yaml")


def test_eval_says_what_it_scores_and_never_guesses_between_two_models(run, tmp_path, capfd):
    values, recipe = run
    assert heldout("export", values["run_dir"], tmp_path / "early", "--step", 2) == 0
    assert re.search(r"Scoring \S+step-00000004", output(capfd, "eval", recipe))
    other = f"model={{from_pretrained: {tmp_path / 'early'}}}"
    assert heldout("eval", recipe, other) == 1
    assert "set run_dir=null" in capfd.readouterr().err
    first = output(capfd, "eval", recipe, other, "run_dir=null", "--json").splitlines()[0]
    assert json.loads(first)["loss"] == pytest.approx(
        records(values, name="a")[1]["loss"], abs=1e-5
    )


def test_eval_scores_sets_that_the_runs_stopping_rules_do_not_know(run, capfd):
    values, recipe = run
    rules = "checkpoint.keep_best=a", "validation.early_stopping={set: a, patience: 1}"
    news = f"validation.sets={{news: {values['validation']['sets']['b']}}}"
    found = json.loads(output(capfd, "eval", recipe, *rules, news, "--json"))
    assert found["loss"] == pytest.approx(records(values, name="b")[-1]["loss"], abs=1e-5)


def test_check_finds_a_wrong_policy_and_missing_weights(run, tmp_path, capfd):
    values, recipe = run
    assert heldout("check", recipe, "training.backoff_policy=nowhere:halve") == 1
    assert "training.backoff_policy: No module" in capfd.readouterr().err
    assert heldout("export", values["run_dir"], tmp_path / "model") == 0
    model = f"model={{from_pretrained: {tmp_path / 'model'}}}"
    assert "would stop" not in output(capfd, "check", recipe, model)
    for path in (tmp_path / "model").glob("*.safetensors*"):
        path.unlink()
    assert "A new run would stop" in output(capfd, "check", recipe, model)


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (["training.profile.start=5"], "nothing is traced"),
        (["optimizer.warmup_iters=4"], "never decays"),
        (
            ["validation.eval_interval=null", "validation.early_stopping={set: a, patience: 1}"],
            "cannot stop the run early",
        ),
    ],
)
def test_an_option_that_will_do_nothing_is_warned_of(run, capfd, overrides, warning):
    assert warning not in output(capfd, "check", run[1])
    assert warning in output(capfd, "check", run[1], *overrides)
