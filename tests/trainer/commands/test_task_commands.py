"""Tasks and samples through score, compare, check, prepare and status."""

import json
import math
from pathlib import Path

import pytest

from tests.quizzes import correct, exported, model_at, quiz, with_tasks
from tests.runs import changed, records, save, train
from tests.trainer.command import heldout
from tests.trainer.commands.scoring import assert_as_if_there, history, printed, score

pytestmark = pytest.mark.slow

KEPT = {"keep_every": 2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    values = with_tasks(
        folder, checkpoint=KEPT, validation={"groups": {"quiz": ["rising", "echo"]}}
    )
    train(values)
    return values


def said(capfd):
    return " ".join("".join(capfd.readouterr()).split())


def test_a_deferred_task_and_added_samples_are_scored_as_if_they_had_been_there(run, tmp_path):
    tasks = {name: task | {"deferred": True} for name, task in run["validation"]["tasks"].items()}
    values = changed(run, run_dir=tmp_path / "run", validation={"tasks": tasks})
    train(changed(values, validation={"samples": ...}))
    assert not records(values, "task")
    assert score(values)
    for name in ("rising/acc", "rising/acc_norm", "echo/exact_match", "quiz"):
        assert_as_if_there(values, run, name)
    ours, theirs = history(values, "samples/2"), history(run, "samples/2")
    for field in ("text", "baseline_text"):
        assert [r[field] for r in ours.values()] == [r[field] for r in theirs.values()]
    assert score(values) == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "validation.tasks.rising.limit=5",
            "validation.tasks.rising: the run scored other samples",
        ),
        ("validation.samples.prompts=[new]", "list new prompts after them"),
        ("validation.groups.mixed=[a, rising/acc]", "a and rising/acc cannot be averaged"),
    ],
)
def test_score_refuses_what_would_not_fit_the_runs_curves(run, capfd, override, message):
    assert heldout("score", run["run_dir"], override) == 1
    assert message in said(capfd)


def test_compare_pairs_the_questions_of_a_runs_task(run, tmp_path, capfd):
    path = run["validation"]["tasks"]["rising"]["path"]
    before, after = (correct(model_at(run, step), path) for step in (0, 4))
    capfd.readouterr()
    models = run["run_dir"], exported(run, 0)
    page = tmp_path / "page.html"
    assert heldout("compare", *models, "validation.sets.a=null", "--json", "--page", page) == 0
    found = {record["set"]: record for record in printed(capfd)}
    assert list(found) == ["rising/acc", "rising/acc_norm", "echo/exact_match"]
    record = found["rising/acc"]
    assert (record["a"], record["b"]) == pytest.approx((after.mean(), before.mean()))
    assert record["difference"] == pytest.approx((before - after).mean())
    assert record["difference_stderr"] == pytest.approx(
        (before - after).std(ddof=1) / math.sqrt(23)
    )
    assert (record["unit"], record["documents"], record["verdict"]) == ("acc", 23, "worse")


def test_compare_keeps_apart_two_runs_tasks_of_one_name(run, tmp_path, capfd):
    other = with_tasks(tmp_path, {"rising": quiz(tmp_path, "falling")})
    train(other)
    capfd.readouterr()
    page = tmp_path / "page.html"
    assert heldout("compare", run["run_dir"], other["run_dir"], "--json", "--page", page) == 0
    found = {record["set"]: record for record in printed(capfd)}
    assert found["rising (A)/acc"]["a"] == records(run, name="rising/acc")[-1]["value"]
    assert found["rising (B)/acc"]["b"] == records(other, name="rising/acc")[-1]["value"]


@pytest.mark.parametrize("command", ["score", "eval", "compare"])
def test_a_stored_recipe_cannot_let_a_task_run_code(tmp_path, command, capfd):
    marker, keys = tmp_path / "ran", quiz(tmp_path, "rising")
    Path(tmp_path, "asking.py").write_text(
        f"open({str(marker)!r}, 'w').close()\ndef text(doc):\n    return doc['q']\n"
    )
    Path(tmp_path, "own.yaml").write_text(
        "task: own\noutput_type: multiple_choice\ndoc_to_text: !function asking.text\n"
        "doc_to_choice: options\ndoc_to_target: label\n"
    )
    task = {"task": str(tmp_path / "own.yaml"), "path": keys["path"], "trust_remote_code": True}
    values = with_tasks(tmp_path, {"own": task})
    train(values)
    marker.unlink()
    run_dir = values["run_dir"]
    arguments = {"score": [run_dir], "eval": ["--checkpoint", run_dir], "compare": [run_dir] * 2}
    assert heldout(command, *arguments[command]) == 1
    assert "trust_remote_code" in said(capfd)
    assert not marker.exists()


def test_check_shows_the_first_request_and_prepare_counts_the_questions(run, tmp_path, capfd):
    recipe = save(changed(run, run_dir=tmp_path / "run"), tmp_path / "recipe.yaml")
    path = Path(run["validation"]["tasks"]["rising"]["path"])
    first = json.loads(path.read_text().splitlines()[0])
    assert heldout("check", recipe) == 0
    text = said(capfd)
    assert f"<|bos|>{first['q']}?⟦ {first['options'][0]}⟧" in text
    assert f"The right answer: {first['options'][first['label']]}" in text
    assert "3 round(s) of all its questions" in text
    assert heldout("prepare", recipe) == 0
    assert "validation.tasks.rising: 23 questions" in said(capfd)
