import math
import os
import shutil
import socket
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from heldout.trainer.errors import RunError
from heldout.trainer.tracking.config import LoggingConfig
from heldout.trainer.tracking.log import check_dashboards, sync
from heldout.trainer.tracking.record import read_records
from tests.trainer.tracking.records import (
    STEERED_BRANCH,
    eventually,
    expected,
    resume,
    run_steered_branch,
    run_with_a_scorer,
    run_with_two_resumes,
    steps,
    train,
)
from tests.trainer.tracking.servers import free_port, get, serving
from tests.trainer.tracking.task_records import (
    TASK_POINTS,
    plain_answer,
    run_with_tasks,
    task_round,
)

pytestmark = pytest.mark.slow


def config_for(uri, experiment="heldout"):
    return LoggingConfig(tensorboard=False, mlflow={"tracking_uri": uri, "experiment": experiment})


class Server:
    """One MLflow server for all of these tests, as it takes longer to start than they to run."""

    def __init__(self, folder):
        self._folder, self._port, self._running = folder, free_port(), ExitStack()
        self.url = None

    def start(self):
        """Returns its address. It may be running already."""
        if not self.url:
            store = ["--backend-store-uri", f"sqlite:///{self._folder}/mlflow.db", "--workers", "1"]
            environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
            self.url = self._running.enter_context(
                serving(self._port, "mlflow", "server", *store, cwd=self._folder, env=environment)
            )
        return self.url

    def stop(self):
        self._running.close()
        self.url = None


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.stop()


def runs(url, experiment):
    from mlflow import MlflowClient

    client = MlflowClient(url)
    found = client.get_experiment_by_name(experiment)
    return client.search_runs([found.experiment_id]) if found else []


def shown(url, experiment):
    points = {}
    for run in runs(url, experiment):
        for key in run.data.metrics:
            query = {"run_id": run.info.run_id, "metric_key": key, "max_results": 1000}
            history = get(f"{url}/api/2.0/mlflow/metrics/get-history", **query)["metrics"]
            points[key] = sorted((point["step"], point["value"]) for point in history)
    return points


def test_two_resumes_and_an_edited_recipe_make_one_run(tmp_path, server, caplog):
    url = server.start()
    run_with_two_resumes(tmp_path, config_for(url, "resumes"))
    [run] = runs(url, "resumes")
    assert shown(url, "resumes") == expected(8)
    assert (run.info.run_name, run.info.status) == (tmp_path.name, "FINISHED")
    assert run.data.params["optimizer.lr"] == "0.5"
    assert run.data.tags["edited.optimizer.lr"] == "0.25"
    assert not caplog.messages


def test_a_scorers_points_arrive_once_in_any_order(tmp_path, server):
    url = server.start()
    config = config_for(url, "scorer")
    run_with_a_scorer(tmp_path, config, lambda: len(shown(url, "scorer")) == len(expected(8)))
    assert shown(url, "scorer") == expected(8)


def test_a_steered_branch_is_shown_once_and_only_a_copy_is_a_new_run(tmp_path, server):
    url = server.start()
    config = config_for(url, "copies")
    run_steered_branch(tmp_path / "original", config)
    assert shown(url, "copies") == STEERED_BRANCH
    copy = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    moved = (tmp_path / "original").rename(tmp_path / "moved")
    for run_dir, loss in [(copy, 1.0), (moved, 2.0)]:
        log = resume(run_dir, config, checkpoint=3)
        log.write([train(4) | {"loss": loss}])
        log.close()
    found = {run.info.run_name: run.data.metrics for run in runs(url, "copies")}
    assert {name: m["train/loss"] for name, m in found.items()} == {"copy": 1, "original": 2}
    assert STEERED_BRANCH.keys() < found["copy"].keys()


def test_tasks_are_metrics_and_samples_are_files_that_hold_up_none(tmp_path, server, caplog):
    from mlflow import MlflowClient

    url = server.start()
    client = MlflowClient(url)
    run_with_tasks(tmp_path / "run", config_for(url, "tasks"))
    assert shown(url, "tasks") == TASK_POINTS and not caplog.messages
    [run] = runs(url, "tasks")
    folder = Path(client.download_artifacts(run.info.run_id, "sample/1", str(tmp_path)))
    assert {file.name: file.read_text() for file in folder.iterdir()} == {
        f"step-0000000{step}.txt": plain_answer(step) for step in (0, 2, 4)
    }

    (tmp_path / "no-folder").touch()
    client.create_experiment("no-store", (tmp_path / "no-folder").as_uri())
    log = resume(tmp_path / "other", config_for(url, "no-store"))
    log.write(task_round(0))
    eventually(lambda: shown(url, "no-store"))
    log.write(task_round(2) + task_round(4))
    log.close()
    assert shown(url, "no-store") == TASK_POINTS
    [warning] = caplog.messages
    assert "the sample answers could not be stored" in warning


def test_an_outage_costs_one_warning_and_sync_fills_the_gap(tmp_path, server, caplog):
    url = server.start()
    config = config_for(url.replace("//", "//user:hunter2@"), "outage")
    log = resume(tmp_path, config)
    log.write(steps(0, 2))
    eventually(lambda: shown(url, "outage") == expected(2))
    server.stop()
    log.write(steps(3, 4))
    eventually(lambda: caplog.messages)
    log.write(steps(5, 6))
    log.close()
    [warning] = caplog.messages
    assert warning.startswith("logging.mlflow: ") and f"heldout sync {tmp_path}" in warning
    assert read_records(tmp_path) == steps(0, 6)

    with pytest.raises(RunError, match=r"logging\.mlflow: ") as refusal:
        sync(tmp_path, config, {})
    url = server.start()
    sync(tmp_path, config, {})
    assert shown(url, "outage") == expected(6)

    resumed = resume(tmp_path, config, checkpoint=6)
    resumed.write([train(7) | {"loss": math.nan}])
    resumed.close(failed=True)
    [run] = runs(url, "outage")
    assert run.info.status == "FAILED" and math.isnan(run.data.metrics["train/loss"])
    saved = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert "hunter2" not in str([warning, refusal.value, run.data.params, saved])


def test_a_server_that_never_answers_stalls_nothing(tmp_path, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        config = config_for(f"http://127.0.0.1:{silent.getsockname()[1]}")
        log = resume(tmp_path, config, closing_seconds=0.5)
        silent.settimeout(120)
        connection, _ = silent.accept()
        with connection:
            started = time.monotonic()
            log.write(steps(0, 2000))
            log.close()
            assert time.monotonic() - started < 10
    [warning] = caplog.messages
    assert "gave up waiting after 0.5 s" in warning


def test_start_up_refuses_bad_credentials_but_not_a_dead_server():
    class Unauthorised(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(401)

    with ThreadingHTTPServer(("127.0.0.1", 0), Unauthorised) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = config_for(f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(RunError, match=r"logging\.mlflow: .*MLFLOW_TRACKING_TOKEN"):
            check_dashboards(config)
        server.shutdown()
    check_dashboards(config)
