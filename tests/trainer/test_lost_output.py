"""No work is lost with the reader of the output, its terminal or its disk."""

import os
import pty
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import run_ranks, try_ranks
from tests.runs import assert_same_run, changed, records, save, state, tiny, train
from tests.trainer.command import heldout
from tests.trainer.commands.scoring import history
from tests.trainer.saving.events import before_step
from tests.trainer.test_torchrun import DEADLINE, wait_until

pytestmark = pytest.mark.slow

HELDOUT = [sys.executable, "-m", "heldout.trainer"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    values = tiny(tmp_path_factory.mktemp("undisturbed"))
    train(values)
    return values


def broken(kind):
    """A descriptor to which every write fails."""
    if kind == "disk":
        return os.open("/dev/full", os.O_WRONLY)
    reader, writer = os.pipe() if kind == "pipe" else pty.openpty()
    os.close(reader)
    return writer


def with_broken(kind, numbers, errors, *arguments):
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
    for number in numbers:
        os.dup2(broken(kind), number)
    return heldout(*arguments)


@pytest.mark.parametrize(
    ("kind", "numbers", "cause"),
    [
        ("pipe", [1], "Broken pipe"),
        ("terminal", [1], "Input/output error"),
        ("disk", [1], "No space left on device"),
        ("pipe", [1, 2], None),
    ],
)
def test_a_run_goes_on_and_says_so_once(undisturbed, tmp_path, kind, numbers, cause):
    values, errors = changed(undisturbed, run_dir=tmp_path / "run"), tmp_path / "errors"
    recipe = save(values, tmp_path / "recipe.yaml")
    assert run_ranks(1, with_broken, kind, numbers, errors, "train", recipe) == [0]
    assert_same_run(values, undisturbed)
    warning = f"warning: cannot write to stdout ({cause}). The run goes on"
    assert errors.read_text().count(warning) == bool(cause)


def test_other_commands_finish_their_work_quietly_when_the_reader_has_left(undisturbed, tmp_path):
    values, errors = changed(undisturbed, run_dir=tmp_path / "run"), tmp_path / "errors"
    train(values)
    recipe, run_dir = save(values, tmp_path / "recipe.yaml"), values["run_dir"]
    late = f"validation.sets.late={values['data']['train']}"
    for arguments in (["check", recipe], ["export", run_dir, tmp_path / "model"]):
        assert run_ranks(1, with_broken, "pipe", [1], errors, *arguments) == [0]
        assert errors.read_text() == ""
    for arguments in (["eval", recipe, "--json"], ["score", run_dir, late, "--json"]):
        assert run_ranks(1, with_broken, "pipe", [1, 2], errors, *arguments) == [0]
    assert (tmp_path / "model" / "model.safetensors").is_file()
    assert 4 in history(values, "late")


def test_results_lost_to_a_full_disk_are_an_error(undisturbed, tmp_path):
    arguments, errors = ["eval", "--checkpoint", undisturbed["run_dir"], "--json"], tmp_path / "log"
    assert run_ranks(1, with_broken, "disk", [1], errors, *arguments) == [1]
    assert "error: stdout: No space left on device" in errors.read_text()


@pytest.mark.parametrize(("kind", "status"), [("pipe", 0), ("disk", 1), ("closed", 0)])
def test_python_adds_no_complaint_as_it_exits(undisturbed, kind, status, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [*HELDOUT, "status", undisturbed["run_dir"]]
    if kind == "closed":
        command = ["sh", "-c", 'exec "$@" >&- <&-', "sh", *command]
    with os.fdopen(broken("disk" if kind == "disk" else "pipe"), "w") as stdout:
        done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, status)


def print_past_a_limit(path):
    from heldout.trainer.tracking.console import Console

    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), 1)
    console, limits = Console(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4, limits[1]))
    console.say("one")
    console.say("two")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    console.say("three")


def test_a_log_goes_on_once_there_is_room_again(tmp_path):
    run_ranks(1, print_past_a_limit, tmp_path / "log")
    assert (tmp_path / "log").read_text() == "one\nthree\n"


def test_a_run_saves_and_stops_when_its_terminal_closes(tmp_path, monkeypatch):
    values = tiny(tmp_path, training={"train_iters": 100_000}, validation={"eval_interval": ...})
    monkeypatch.setenv("TERM", "xterm")
    window, terminal = pty.openpty()
    os.set_blocking(window, False)
    # Opened by a session's leader, it becomes the terminal whose closing sends SIGHUP.
    shell = ["sh", "-c", f'exec "$@" <> {os.ttyname(terminal)} >&0 2>&0', "sh"]
    command = [*shell, *HELDOUT, "train", save(values, tmp_path / "recipe.yaml")]

    def shows_a_step():
        try:
            return b"tokens/s" in os.read(window, 1 << 16)
        except BlockingIOError:
            return False

    process = subprocess.Popen(command, start_new_session=True)
    try:
        wait_until(shows_a_step, process)
        os.close(window)
        assert process.wait(DEADLINE) == 0
    finally:
        process.kill()
        os.close(terminal)
    assert state(values)["step"] == records(values)[-1]["step"] > 0
    assert "stopped for SIGHUP" in Path(values["run_dir"], "status.json").read_text()


def train_under_nohup(recipe):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with before_step(2, lambda _: signal.raise_signal(signal.SIGHUP)):
        return heldout("train", recipe)


def test_under_nohup_a_run_goes_on(undisturbed, tmp_path):
    values = changed(undisturbed, run_dir=tmp_path / "run")
    assert run_ranks(1, train_under_nohup, save(values, tmp_path / "recipe.yaml")) == [0]
    assert_same_run(values, undisturbed)


def hang_up_in_start_up(recipe, errors):
    from heldout.trainer.setup import run

    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
    run.build_parts = lambda *args, **options: signal.raise_signal(signal.SIGHUP)
    heldout("train", recipe)


def test_a_hangup_before_there_is_anything_to_save_leaves_a_message(tmp_path):
    recipe, errors = save(tiny(tmp_path), tmp_path / "recipe.yaml"), tmp_path / "errors"
    [outcome] = try_ranks(1, hang_up_in_start_up, recipe, errors)
    assert outcome.exit_code == -signal.SIGHUP and "Ended by SIGHUP" in errors.read_text()
