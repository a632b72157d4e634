import math
import subprocess
import sys

import pytest
from pydantic import ValidationError

from heldout.trainer.errors import RunError
from heldout.trainer.tracking.config import LoggingConfig
from heldout.trainer.tracking.log import sync
from heldout.trainer.tracking.record import read_records
from tests.trainer.tracking.records import resume, steps, train

NO_DASHBOARDS = LoggingConfig(tensorboard=False)


def test_a_resume_drops_later_records_and_a_torn_line(tmp_path):
    log = resume(tmp_path, NO_DASHBOARDS)
    log.write(steps(0, 14))
    log.make_durable()
    log.close()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "train", "st')
    assert read_records(tmp_path) == steps(0, 14)

    log = resume(tmp_path, NO_DASHBOARDS, checkpoint=10)
    assert read_records(tmp_path) == steps(0, 10)
    log.write(steps(11, 20))
    assert read_records(tmp_path) == steps(0, 20)
    log.close()


def test_non_finite_losses_are_recorded_as_such(tmp_path):
    log = resume(tmp_path, NO_DASHBOARDS)
    log.write([train(1) | {"loss": math.nan}, train(2) | {"loss": math.inf}])
    log.close()
    assert [str(record["loss"]) for record in read_records(tmp_path)] == ["nan", "inf"]


def test_a_damaged_line_is_named_and_the_record_left_alone(tmp_path):
    damaged = '{"kind": "train", "step": 1}\noops\n'
    (tmp_path / "metrics.jsonl").write_text(damaged)
    with pytest.raises(RunError, match=r"metrics\.jsonl:2: "):
        resume(tmp_path, NO_DASHBOARDS, checkpoint=5)
    assert (tmp_path / "metrics.jsonl").read_text() == damaged


def test_sync_refuses_a_folder_that_is_no_run(tmp_path):
    with pytest.raises(RunError, match=r"no metrics\.jsonl"):
        sync(tmp_path, LoggingConfig(), {})


@pytest.mark.parametrize(
    ("uri", "public"),
    [
        ("https://me:hunter2@host:5000/mlflow", "https://host:5000/mlflow"),
        ("https://me:hunter2/#@x@host", "https://host"),
        ("https://host/mlflow?token=hunter2", "https://host/mlflow"),
        ("postgresql://me:hunter2@host/db", "postgresql://host/db"),
        ("me:hunter2@host", "host"),
        ("sqlite:////home/me@lab/mlflow.db", "sqlite:////home/me@lab/mlflow.db"),
    ],
)
def test_credentials_never_come_out_of_the_config(uri, public):
    config = LoggingConfig(mlflow={"tracking_uri": uri})
    assert config.model_dump(mode="json")["mlflow"]["tracking_uri"] == public
    assert "hunter2" not in repr(config)


def test_a_rejected_key_is_not_echoed():
    with pytest.raises(ValidationError, match="api_key") as refusal:
        LoggingConfig(wandb={"api_key": "hunter2"})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.slow
def test_the_trainer_s_process_imports_no_dashboard_and_exits_without_closing(tmp_path):
    script = """
import pathlib, sys
from heldout.trainer.tracking.config import LoggingConfig
from heldout.trainer.tracking.log import RunLog, check_dashboards
config = LoggingConfig(wandb={"offline": True})
check_dashboards(config)
RunLog(pathlib.Path(sys.argv[1]), config, params={})
print({"wandb", "tensorboard", "torch", "numpy"} & sys.modules.keys())
"""
    ran = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, timeout=120)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, b"set()\n", b"")
