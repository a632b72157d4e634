"""What a real run's tasks and samples look like, on its pages and in `heldout compare`."""

import json
from pathlib import Path

import pytest

from tests.quizzes import PROMPTS, echo, exported, quiz, with_tasks
from tests.runs import changed, records, train
from tests.trainer.command import heldout
from tests.trainer.report.screen import words

pytestmark = pytest.mark.slow


def test_a_run_of_tasks_alone_shows_what_flipped_and_what_was_answered(tmp_path, show, capfd):
    tasks = {
        "falling": quiz(tmp_path, "falling", metric_list=["acc"]),
        "echo": echo(tmp_path, metric_list=["chrf"]),
    }
    values = with_tasks(tmp_path, checkpoint={"keep_every": 4})
    values = changed(values, validation={"tasks": tasks, "sets": {}})
    train(values)
    page = show(Path(values["run_dir"]))
    assert page.inner_text("h1") == "0 sets improved, 1 got worse, 1 without an interval"

    lost = round(-23 * records(values, "task", "falling/acc")[-1]["delta"])
    assert words(page.locator("#questions .worse h4")) == [f"Right to wrong {lost} questions"]
    lines = Path(tasks["falling"]["path"]).read_text().splitlines()
    for flip in page.locator("#questions .worse article").all():
        row = json.loads(lines[int(flip.locator(".source").text_content().rpartition(":")[2]) - 1])
        question, expected, baseline, latest = flip.locator("blockquote").all_text_contents()
        assert row["q"] in question and latest in row["options"]
        assert expected == baseline == row["options"][row["label"]] != latest
    assert page.locator("#samples .prompt").all_text_contents() == PROMPTS
    assert page.locator("#samples .baseline blockquote").count() == len(PROMPTS)

    before, path = exported(values, 0), tmp_path / "compare.html"
    capfd.readouterr()
    assert heldout("compare", before, values["run_dir"], "--page", path) == 0
    said = [line.split() for line in capfd.readouterr().out.splitlines() if line]
    rows = {line[0]: (line[1:3], line[-2:]) for line in said}
    assert rows["falling/acc"] == (["acc", "↑"], ["worse", "23"])
    assert rows["echo/chrf"] == (["chrf", "↑"], ["-", "5"])
    assert " ".join(said[-1]).endswith("with the questions that flipped")
    page.goto(path.as_uri())
    assert words(page.locator(".worse h4")) == [f"Right in A, wrong in B {lost} questions"]
