"""W&B and Comet, read back from the files that their libraries write offline."""

import json
import socket
import struct
import subprocess
import sys
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest

from heldout.trainer.errors import RunError
from heldout.trainer.tracking.config import LoggingConfig
from heldout.trainer.tracking.log import check_dashboards, sync
from tests.trainer.tracking.records import (
    STEERED_BRANCH,
    eventually,
    expected,
    run_steered_branch,
    run_with_a_scorer,
    run_with_two_resumes,
    steps,
)
from tests.trainer.tracking.task_records import (
    AWKWARD,
    PROMPT,
    TASK_POINTS,
    plain_answer,
    preformatted,
    run_with_tasks,
)

pytestmark = pytest.mark.slow

WANDB = LoggingConfig(tensorboard=False, wandb={"project": "study", "offline": True})
COMET = LoggingConfig(tensorboard=False, comet={"project": "study", "offline": True})
BLOCK = 32768


def wandb_records(run_dir):
    from wandb.proto.wandb_internal_pb2 import Record

    for path in run_dir.glob("dashboards/wandb/offline-run-*/*.wandb"):
        data, at, payload = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if BLOCK - at % BLOCK < 7:
                at += BLOCK - at % BLOCK
                continue
            _, length, chunk_type = struct.unpack_from("<IHB", data, at)
            payload += data[at + 7 : at + 7 + length]
            at += 7 + length
            if chunk_type in (1, 4):  # whole, or the last part
                yield Record.FromString(payload)
                payload = b""


def wandb_points(run_dir):
    """Each value against the axis that W&B was told to draw it on."""
    records, points = list(wandb_records(run_dir)), defaultdict(list)
    axes = {r.metric.glob_name: r.metric.step_metric for r in records if r.metric.glob_name}
    for record in records:
        row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
        for key, value in row.items():
            if "/" in key and not key.startswith("sample/"):
                points[key].append((row[axes[key.split("/")[0] + "/*"]], value))
    return {key: sorted(values) for key, values in points.items()}


def comet_archives(run_dir):
    points, experiments, rates = defaultdict(list), set(), set()
    for path in run_dir.glob("dashboards/comet/*.zip"):
        with zipfile.ZipFile(path) as archive:
            about = json.loads(archive.read("experiment.json"))
            messages = [json.loads(m)["payload"] for m in archive.open("messages.json")]
        experiments.add((about["offline_id"], about["project_name"]))
        for message in messages:
            if metric := message.get("metric"):
                points[metric["metricName"]].append((metric["step"], metric["metricValue"]))
            if (message.get("param") or {}).get("paramName") == "optimizer.lr":
                rates.add(message["param"]["paramValue"])
    points.pop("process duration", None)  # Comet's own
    return {key: sorted(values) for key, values in points.items()}, experiments, rates


def test_wandb_gets_one_run_with_each_point_once(tmp_path, caplog, capfd):
    run_with_two_resumes(tmp_path, WANDB)
    assert wandb_points(tmp_path) == expected(8)
    started = [record.run for record in wandb_records(tmp_path) if record.HasField("run")]
    assert len({run.run_id for run in started}) == 1
    assert {(run.project, run.display_name) for run in started} == {("study", tmp_path.name)}
    updates = [item for record in wandb_records(tmp_path) for item in record.config.update]
    assert {json.loads(u.value_json)["lr"] for u in updates if u.key == "optimizer"} == {0.5, 0.25}
    assert not caplog.messages
    assert capfd.readouterr() == ("", "")


def test_wandb_gets_a_scorers_points_once_and_summarises_the_last_step(tmp_path):
    run_with_a_scorer(tmp_path, WANDB)
    assert wandb_points(tmp_path) == expected(8)
    updates = [item for record in wandb_records(tmp_path) for item in record.summary.update]
    summary = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in updates}
    assert (summary["step"], summary["validation/wiki/loss"]) == (8, 1.5)


def test_comet_gets_a_scorers_points_once(tmp_path):
    run_with_a_scorer(tmp_path, COMET)
    assert comet_archives(tmp_path)[0] == expected(8)


def test_a_killed_trainer_loses_nothing_that_it_had_recorded(tmp_path):
    script = f"""
import os, pathlib, signal
from {__name__} import WANDB
from {__package__}.records import resume, steps
log = resume(pathlib.Path({str(tmp_path)!r}), WANDB)
log.write(steps(0, 4))
os.kill(os.getpid(), signal.SIGKILL)
"""
    root = Path(__file__).parents[3]
    assert subprocess.run([sys.executable, "-c", script], cwd=root).returncode == -9

    def closed():
        ledgers = tmp_path.glob("dashboards/wandb-*.json")
        return any(json.loads(path.read_text())["last_steps"] for path in ledgers)

    eventually(closed)
    assert wandb_points(tmp_path) == expected(4)
    assert [r.exit.exit_code for r in wandb_records(tmp_path) if r.HasField("exit")] == [1]


def test_comet_gets_one_experiment_with_each_point_once_and_sync_adds_the_rest(tmp_path, caplog):
    run_with_two_resumes(tmp_path, COMET)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in steps(9, 10))
    sync(tmp_path, COMET, {})

    points, experiments, rates = comet_archives(tmp_path)
    assert points == expected(10)
    assert [project for _, project in experiments] == ["study"]
    assert rates == {0.5, 0.25}
    assert not caplog.messages


def test_shares_budgets_and_marks_arrive_once(tmp_path, caplog):
    run_steered_branch(tmp_path, WANDB.model_copy(update={"comet": COMET.comet}))
    assert wandb_points(tmp_path) == STEERED_BRANCH
    assert comet_archives(tmp_path)[0] == STEERED_BRANCH
    assert not caplog.messages


def test_tasks_and_sample_answers_arrive_once(tmp_path, caplog):
    run_with_tasks(tmp_path, WANDB.model_copy(update={"comet": COMET.comet}))
    assert wandb_points(tmp_path) == TASK_POINTS
    assert comet_archives(tmp_path)[0] == TASK_POINTS
    assert not caplog.messages

    pages = []
    for record in wandb_records(tmp_path):
        row = {(i.key, *i.nested_key)[not i.key :]: i.value_json for i in record.history.item}
        if path := row.get(("sample/1", "path")):
            [file] = tmp_path.glob(f"dashboards/wandb/offline-run-*/files/{json.loads(path)}")
            pages.append((int(row["step",]), preformatted(file.read_text())))
    assert sorted(pages) == [(s, [PROMPT, f"{AWKWARD}{s}", "before"]) for s in (0, 2, 4)]

    texts = []
    for path in tmp_path.glob("dashboards/comet/*.zip"):
        with zipfile.ZipFile(path) as archive:
            for upload in (json.loads(m)["payload"] for m in archive.open("messages.json")):
                if upload.get("upload_type") == "text-sample":
                    text = archive.read(upload["file_path"]).decode()
                    texts.append((upload["additional_params"]["step"], text))
    assert sorted(texts) == [(step, plain_answer(step)) for step in (0, 2, 4)]


def test_a_missing_key_is_refused_at_start_up(tmp_path, monkeypatch):
    for name in ("COMET_API_KEY", "COMET_CONFIG", "COMET_START_ONLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("COMET_URL_OVERRIDE", f"http://127.0.0.1:{server.getsockname()[1]}/")
        with pytest.raises(RunError, match=r"^logging\.comet: no API key.*offline: true`$"):
            check_dashboards(LoggingConfig(wandb=WANDB.wandb, comet={}))


def test_a_missing_extra_is_refused_at_start_up(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['comet_ml'] = None\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RunError, match=r"logging\.comet: .*pip install 'heldout\[comet\]'"):
        check_dashboards(COMET)
