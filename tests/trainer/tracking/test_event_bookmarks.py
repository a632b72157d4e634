import json

import pytest
from tensorboard.compat.proto.event_pb2 import Event

from heldout.trainer.tracking.config import LoggingConfig
from heldout.trainer.tracking.record import LONG_LOG
from heldout.trainer.tracking.tracker import event_files
from heldout.trainer.validation.score_folder import ScoreFolder
from tests.trainer.tracking.records import resume, validation

pytestmark = pytest.mark.slow


def train(step, loss, *sources):
    shares = {name: {"weight": 1.0} for name in sources}
    return {"kind": "train", "step": step, "loss": loss, "sources": shares, "filler": "x" * 10_000}


def points(run_dir, tag):
    """Each point in the event file, as (step, value, when it was written)."""
    [path] = event_files(run_dir)
    data, found = path.read_bytes(), []
    while data:
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        values = (value.simple_value for value in event.summary.value if value.tag == tag)
        found += [(event.step, value, event.wall_time) for value in values]
    return found


def run(run_dir, checkpoint, records):
    log = resume(run_dir, LoggingConfig(), checkpoint)
    log.write(records)
    log.close()


def test_a_resume_keeps_the_early_events_and_none_of_a_crashed_attempt(tmp_path):
    run(tmp_path, -1, [train(step, 1.0, "web" if step < 3 else "code") for step in range(1, 101)])
    before = points(tmp_path, "train/loss")
    run(tmp_path, 70, [train(step, 2.0, "code") for step in range(71, 81)])
    after = points(tmp_path, "train/loss")
    assert after[:30] == before[:30]
    assert [point[:2] for point in after] == [(s, 1 if s <= 70 else 2) for s in range(1, 81)]
    shares = [point[:2] for point in points(tmp_path, "train/sources/web/weight")]
    assert shares == [(step, int(step < 3)) for step in range(1, 81)]

    log = resume(tmp_path, LoggingConfig(), 80)
    (tmp_path / "scores").mkdir()
    ScoreFolder(tmp_path).append(validation(2))
    log.close()
    assert [point[0] for point in points(tmp_path, "validation/wiki/loss")] == [2]
    assert [point[:2] for point in points(tmp_path, "train/loss")] == [p[:2] for p in after]


def test_a_short_job_does_not_wait_for_a_long_log_to_be_mirrored(tmp_path, caplog):
    last = LONG_LOG // 10_000 + 1
    lines = (json.dumps(train(step, 1.0)) + "\n" for step in range(1, last + 1))
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    run(tmp_path, last, [])
    assert len(points(tmp_path, "train/loss")) < last
    assert f"`heldout sync {tmp_path}` fills any gap" in caplog.text
