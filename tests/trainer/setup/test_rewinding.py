"""What a start does with the results that are in its way."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from heldout.trainer.commands.demo import write_demo
from heldout.trainer.errors import RunError
from heldout.trainer.setup import rewinding
from heldout.trainer.state import TrainState
from heldout.trainer.tracking import log
from heldout.trainer.tracking.record import append_records
from tests.ranks import run_ranks
from tests.runs import assert_same_run, changed, tiny, train
from tests.trainer.command import heldout

pytestmark = pytest.mark.slow


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def fill(run_dir, files):
    for name, data in files.items():
        (run_dir / name).parent.mkdir(parents=True, exist_ok=True)
        (run_dir / name).write_bytes(data)


def lines(*steps, **fields):
    records = ({"kind": "train", "step": step} | fields for step in steps)
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def at_step(run_dir, step):
    """A starting point with a checkpoint of `step`, or with none."""
    weights = SimpleNamespace(path=run_dir / "checkpoint")
    state = TrainState(step=step or 0)
    return SimpleNamespace(state=state, weights=weights, resume=step is not None, branches=False)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    values = tiny(tmp_path_factory.mktemp("whole"), checkpoint={"save_interval": 2})
    train(values)
    return values


@pytest.fixture
def copy(whole, tmp_path):
    return changed(whole, run_dir=shutil.copytree(whole["run_dir"], tmp_path / "run"))


def test_with_the_checkpoints_moved_away_the_results_are_set_aside(whole, copy, capfd):
    run_dir = Path(copy["run_dir"])
    shutil.rmtree(run_dir / "checkpoints")
    theirs = {"documents/my-step-by-step.parquet": b"mine", "tensorboard/events.other": b"mine"}
    scored = {"scores/metrics.jsonl": b"{}\n", "tensorboard/events.out.tfevents.1.heldout": b"e"}
    fill(run_dir, theirs | scored)
    before = contents(run_dir)
    train(copy)
    [aside] = (run_dir / "set-aside").iterdir()
    stay = {*theirs, ".lock", ".last-save", "status.json"}
    stay |= {name for name in before if name.startswith("memory/")}
    assert contents(aside) == {name: data for name, data in before.items() if name not in stay}
    assert theirs.items() <= contents(run_dir).items()
    [warning] = [line for line in capfd.readouterr().out.splitlines() if str(aside) in line]
    assert warning.startswith("warning: ")
    assert_same_run(copy, whole)


def test_going_back_a_checkpoint_sets_the_later_results_aside(whole, copy, capfd):
    run_dir = Path(copy["run_dir"])
    shutil.rmtree(run_dir / "checkpoints/step-00000004")
    before = contents(run_dir)
    train(copy)
    [aside] = (run_dir / "set-aside").iterdir()
    copied = ("recipe.yaml", "report.html", "documents/validation-step-00000004.parquet")
    later = [x for x in before["metrics.jsonl"].splitlines(True) if json.loads(x)["step"] > 2]
    assert contents(aside) == {n: before[n] for n in copied} | {"metrics.jsonl": b"".join(later)}
    assert "warning: The run goes back to step 2" in capfd.readouterr().out
    assert_same_run(copy, whole)


def test_a_hand_written_recipe_in_the_run_dir_is_copied_once(tmp_path, capfd):
    values = tiny(tmp_path, training={"train_iters": 1})
    written = f"# my notes\n{json.dumps(values)}".encode()
    fill(run_dir := Path(values["run_dir"]), {"recipe.yaml": written})
    for length in (1, 2, 3):
        assert not heldout("train", run_dir / "recipe.yaml", f"training.train_iters={length}")
    [aside] = (run_dir / "set-aside").iterdir()
    assert contents(aside) == {"recipe.yaml": written}
    assert capfd.readouterr().out.count("set aside") == 1


def test_a_recipe_that_was_edited_in_place_is_copied_on_a_resume(tmp_path):
    fill(tmp_path, {"recipe.yaml": b"a: 2  # why", "checkpoint/recipe.yaml": b"a: 1"})
    rewinding.rewind(tmp_path, at_step(tmp_path, 2), b"a: 2")
    assert list(contents(tmp_path / "set-aside").values()) == [b"a: 2  # why"]


@pytest.mark.parametrize("step", [None, 2])
def test_crashes_leave_only_the_last_three_attempts_and_no_warning(tmp_path, caplog, step):
    rewinding.rewind(tmp_path, at_step(tmp_path, step), b"a: 1")
    fill(tmp_path, {"set-aside/20200101-000000-000000/metrics.jsonl": b"for good"})
    for attempt in range(6):
        fill(tmp_path, {"metrics.jsonl": lines(3, lr=attempt)})
        rewinding.rewind(tmp_path, at_step(tmp_path, step), b"a: 1")
    kept = [path.read_bytes() for path in sorted(tmp_path.glob("set-aside/*/metrics.jsonl"))]
    assert kept == [b"for good", *(lines(3, lr=attempt) for attempt in (3, 4, 5))]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


class Killed(BaseException):
    pass


def is_killed_at_line(number, function):
    """Raises at that line of the trainer's code, and returns False if it is never reached."""
    package = str(Path(rewinding.__file__).parents[1])

    def trace(frame, event, argument):
        nonlocal number
        number -= event == "line"
        if number == 0:
            raise Killed
        return trace if frame.f_code.co_filename.startswith(package) else None

    sys.settrace(trace)
    try:
        function()
    except Killed:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore:unclosed")
@pytest.mark.parametrize("step", [None, 2])
def test_a_kill_at_any_line_loses_nothing(tmp_path, monkeypatch, step):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # it matters only to a power cut
    files = {
        "metrics.jsonl": lines(1, 2) + lines(2, kind="test", set="t") + lines(2, 3, lr=1),
        "scores/metrics.jsonl": lines(2, 3, kind="validation", set="a"),
        "documents/validation-step-00000003.parquet": b"documents\n",
        "recipe.yaml": b"# mine\n",
        ".last-save": b"%d" % (step or -1),
    }
    everything = {x for name, data in files.items() if name[0] != "." for x in data.splitlines()}
    number, was_killed = 0, True
    while was_killed:
        number += 1
        fill(run_dir := tmp_path / str(number), files)

        def start(run_dir=run_dir):
            rewinding.rewind(run_dir, at_step(run_dir, step), b"a: 1")

        was_killed = is_killed_at_line(number, start)
        start()
        left = contents(run_dir)
        lasting = (data for name, data in left.items() if "interrupted" not in name)
        assert everything <= {line for data in lasting for line in data.splitlines()}
        assert left.get("metrics.jsonl") == (step and lines(1, 2) + lines(2, lr=1))
    assert number > 50


def test_the_demo_sets_aside_a_file_that_is_in_its_way(tmp_path):
    fill(tmp_path, {"text/prose.jsonl": b"mine"})
    write_demo(tmp_path)
    assert list(contents(tmp_path / "set-aside").values()) == [b"mine"]


def train_until_the_disk_fills(values):
    """Half of step 3's first line reaches the disk. Returns the error."""

    def append(file, records):
        if records[0]["step"] == 3:
            file.write(json.dumps(records[0]).encode()[:30])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append_records(file, records)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError) as failure:
        patch.setattr(log, "append_records", append)
        train(values)
    return str(failure.value)


def test_a_disk_that_fills_in_mid_line_is_named_and_the_resume_is_the_same_run(whole, tmp_path):
    values = changed(whole, run_dir=tmp_path / "run")
    message = train_until_the_disk_fills(values)
    assert f"{tmp_path}/run/metrics.jsonl" in message and "space left" in message
    train(values)
    assert_same_run(values, whole)


def test_every_rank_stops_soon_after_the_log_cannot_be_written(tmp_path):
    values = tiny(tmp_path, training={"train_iters": 10**6}, validation={"eval_interval": 10**6})
    first, second = run_ranks(2, train_until_the_disk_fills, values)
    assert first == second and f"{tmp_path}/run/metrics.jsonl" in first


@pytest.mark.parametrize("later_steps", [2, 6])
def test_checkpoints_that_are_put_back_do_not_join_a_later_start_s_log_silently(
    tmp_path, capsys, later_steps
):
    run_dir, steps = tmp_path / "run", {"train_iters": 8, "log_interval": 1}
    train(values := tiny(tmp_path, training=steps | {"exit_interval": 4}))
    (run_dir / "checkpoints").rename(tmp_path / "moved")
    train(changed(values, optimizer={"lr": 1e-4}, training={"exit_interval": later_steps}))
    shutil.rmtree(run_dir / "checkpoints")
    shutil.copytree(tmp_path / "moved", run_dir / "checkpoints")
    if later_steps < 4:
        train(values)
        assert "metrics.jsonl lacks step 4" in capsys.readouterr().out
        return
    before = (run_dir / "metrics.jsonl").read_bytes()
    with pytest.raises(RunError, match="is another run's: at step 4"):
        train(values)
    assert (run_dir / "metrics.jsonl").read_bytes() == before

    # As the manual says.
    (aside,) = (run_dir / "set-aside").iterdir()
    shutil.copytree(aside, run_dir, dirs_exist_ok=True)
    train(values)
    train(whole := tiny(tmp_path, training=steps, run_dir=tmp_path / "whole"))
    assert_same_run(values, whole)


def test_a_checkpoint_knows_its_log_though_its_own_job_logged_no_update(tmp_path):
    run_dir = tmp_path / "run"
    values = tiny(tmp_path, training={"train_iters": 8, "log_interval": 4})
    for stop in (5, 6):
        train(changed(values, training={"exit_interval": stop}))
    (run_dir / "checkpoints").rename(tmp_path / "moved")
    train(changed(values, optimizer={"lr": 1e-4}))
    shutil.rmtree(run_dir / "checkpoints")
    (tmp_path / "moved").rename(run_dir / "checkpoints")
    with pytest.raises(RunError, match="is another run's: at step 4"):
        train(values)


def test_a_page_that_a_power_cut_lost_after_the_checkpoint_is_set_aside(whole, tmp_path):
    values = changed(whole, run_dir=tmp_path / "run")
    train(changed(values, training={"exit_interval": 4}))
    with (tmp_path / "run" / "metrics.jsonl").open("ab") as file:
        file.write(bytes(300) + b'ns": 64}\n' + lines(6))
    train(values)
    assert_same_run(values, whole)
