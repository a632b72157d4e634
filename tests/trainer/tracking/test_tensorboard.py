import math
import re
from unittest import mock

import pytest

from heldout.trainer.tracking.config import LoggingConfig
from heldout.trainer.tracking.log import sync
from tests.trainer.tracking.records import (
    KEYS,
    STEERED_BRANCH,
    eventually,
    expected,
    resume,
    run_steered_branch,
    run_with_a_scorer,
    steps,
    train,
)
from tests.trainer.tracking.servers import free_port, get, serving
from tests.trainer.tracking.task_records import (
    AWKWARD,
    PROMPT,
    TASK_POINTS,
    preformatted,
    run_with_tasks,
)

pytestmark = pytest.mark.slow


def shown(url):
    tags = get(f"{url}/data/plugin/scalars/tags").get(".", {})
    series = {tag: get(f"{url}/data/plugin/scalars/scalars", run=".", tag=tag) for tag in tags}
    return {tag: [(step, value) for _, step, value in points] for tag, points in series.items()}


def test_default_server_shows_the_record_and_nothing_of_a_crashed_attempt(tmp_path):
    crashed = resume(tmp_path, LoggingConfig())
    crashed.write(steps(0, 2))
    crashed.write([record | {"loss": 99.0, "aux": {"lost": 1.0}} for record in steps(3, 10)])
    crashed.close()
    resumed = resume(tmp_path, LoggingConfig(), checkpoint=2)
    resumed.write(steps(3, 4))
    resumed.close()

    with serving(free_port(), "tensorboard.main", "--logdir", tmp_path / "tensorboard") as url:
        assert eventually(lambda: shown(url)) == expected(4)
        category, _ = get(f"{url}/data/plugin/custom_scalars/layout")["category"]
    [pattern] = category["chart"][0]["multiline"]["tag"]
    overlaid = {tag for tag in expected(4) if re.match(pattern, tag)}
    assert overlaid == {f"validation/{key}/loss" for key in KEYS.values()}


def test_points_arrive_while_the_run_goes_on_and_keep_a_non_finite_loss(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def losses():
        if not list(tmp_path.glob("tensorboard/*")):
            return []
        events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
        return events.Scalars("train/loss") if "train/loss" in events.Tags()["scalars"] else []

    log = resume(tmp_path, LoggingConfig())
    log.write([train(1) | {"loss": math.inf}, train(2) | {"loss": math.nan}])
    eventually(lambda: len(losses()) == 2)
    log.close()
    assert [(event.step, str(event.value)) for event in losses()] == [(1, "inf"), (2, "nan")]


def test_a_scorers_points_are_put_in_order_while_the_run_goes_on_and_after(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tag, seen = f"validation/{KEYS['c#']}/loss", []

    def has_arrived():
        files = list(tmp_path.glob("tensorboard/*"))
        return files and tag.encode() in files[0].read_bytes()

    def note_the_live_order(*arguments):
        seen.append(
            [
                event.step
                for event in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars(tag)
            ]
        )
        sync(*arguments)

    with mock.patch("tests.trainer.tracking.records.sync", note_the_live_order):
        run_with_a_scorer(tmp_path, LoggingConfig(), has_arrived)
    assert seen[0] == [0, 4]
    with serving(free_port(), "tensorboard.main", "--logdir", tmp_path / "tensorboard") as url:
        assert eventually(lambda: shown(url)) == expected(8)


def test_shares_budgets_and_marks_are_shown_and_overlaid(tmp_path):
    run_steered_branch(tmp_path, LoggingConfig())
    with serving(free_port(), "tensorboard.main", "--logdir", tmp_path / "tensorboard") as url:
        assert eventually(lambda: shown(url)) == STEERED_BRANCH
        _, category = get(f"{url}/data/plugin/custom_scalars/layout")["category"]
    assert [
        {tag for tag in STEERED_BRANCH if re.match(*chart["multiline"]["tag"], tag)}
        for chart in category["chart"]
    ] == [
        {"validation/code/delta", "validation/code/max_regression"},
        {f"train/sources/{name}/weight" for name in ("web", "replay", "books")},
    ]


def test_tasks_have_charts_by_metric_and_samples_survive_markdown(tmp_path):
    run_with_tasks(tmp_path, LoggingConfig())
    with serving(free_port(), "tensorboard.main", "--logdir", tmp_path / "tensorboard") as url:
        assert eventually(lambda: shown(url)) == TASK_POINTS
        categories = get(f"{url}/data/plugin/custom_scalars/layout")["category"]
        texts = get(f"{url}/data/plugin/text/text", run=".", tag="sample/1")
    assert [(text["step"], preformatted(text["text"])) for text in texts] == [
        (step, [PROMPT, f"{AWKWARD}{step}", "before"]) for step in (0, 2, 4)
    ]
    charts = {
        chart["title"]: {tag for tag in TASK_POINTS if re.match(*chart["multiline"]["tag"], tag)}
        for category in categories
        for chart in category["chart"]
    }
    assert charts["acc by task"] == {"task/quiz/acc/value", "task_group/mmlu/acc/value"}
    assert charts["task/quiz/acc: change and budget"] == {
        "task/quiz/acc/delta",
        "task/quiz/acc/delta_limit",
    }
    assert charts["Change from the baseline by set"] == set()
