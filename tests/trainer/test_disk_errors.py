"""Each command on a disk that is really full or read-only, for a user who is not root."""

import io
import json
import os
import re
import tempfile
from contextlib import nullcontext, redirect_stderr, redirect_stdout

import pytest

from heldout.trainer import Recipe, Trainer, cli
from heldout.trainer.errors import USER_ERRORS
from heldout.trainer.report import page
from heldout.trainer.training.step import Stepper
from tests.disks import read_only
from tests.runs import assert_same_run, changed, save, tiny, train
from tests.shortcuts import charting_library
from tests.trainer.command import heldout
from tests.trainer.model.folders import starting_from, write_model

pytestmark = pytest.mark.slow

FULL, DENIED, READ_ONLY = "No space left on device", "Permission denied", "Read-only file system"
PAGE = 4096


def command(*arguments):
    """The exit status and the error message."""
    cli.SECONDS_FOR_FIRST_RANK = 0
    page.charting_library = charting_library  # the report is a tiny run's largest file
    with redirect_stderr(io.StringIO()) as said:
        status = heldout(*arguments)
    return status or 0, said.getvalue()


def commands(*lines):
    return [command(*line) for line in lines]


def assert_names(ending, path, cause):
    status, message = ending
    assert status == 1 and str(path) in message and cause in message, ending
    assert not re.search(r"Errno|Error\b|Traceback|os error", message), ending


def run_on(disk, tmp_path, **changes):
    values = tiny(tmp_path, run_dir=disk.path / "run", checkpoint={"save_interval": 2})
    values = changed(values, **changes)
    return values, save(values, tmp_path / "recipe.yaml")


@pytest.mark.parametrize(("ranks", "background"), [(1, False), (2, True)])
def test_a_run_that_keeps_filling_the_disk_says_where_and_ends_as_the_same_run(
    disk, tmp_path, ranks, background
):
    values, recipe = run_on(disk, tmp_path, checkpoint={"async_save": background})
    expected = changed(values, run_dir=tmp_path / "expected")
    train(expected, ranks)
    places = set()
    for pages in (*range(9), 50, 50, 50, 200):
        disk.fill(leave=pages * PAGE)
        for ending in disk.run_ranks(ranks, command, "train", recipe):
            assert_names(ending, disk.path / "run", FULL)
            places.add(re.search(rf"{disk.path}/run/([^/: ]+)", ending[1])[1])
    assert {"checkpoints", "documents", "report.html"} <= places
    disk.free()
    disk.run_ranks(ranks, command, "train", recipe)
    disk.run_ranks(1, assert_same_run, values, expected)
    assert not list(disk.seen(disk.path).rglob("*.partial"))


def train_until_the_log_is_full(disk, values):
    """Fills the disk at the first update, so that the next write to fail is one of the log's."""
    step = Stepper.step

    def filling(stepper, state):
        if state.step == 0 and os.environ["RANK"] == "0":
            disk.fill()
        return step(stepper, state)

    Stepper.step = filling
    return train_from_python(values)


def test_a_full_log_is_an_error_of_ours_on_every_rank(disk, tmp_path):
    rarely = {"checkpoint": {"save_interval": 1000}, "validation": {"eval_interval": 1000}}
    values, _ = run_on(disk, tmp_path, training={"train_iters": 200}, **rarely)
    for ending in disk.run_ranks(2, train_until_the_log_is_full, disk, values):
        assert_names(ending, disk.path / "run" / "metrics.jsonl", FULL)


@pytest.mark.parametrize("how", ["permissions", "mount"])
def test_a_read_only_run_can_be_read_and_says_why_it_cannot_be_written(disk, tmp_path, how):
    _, recipe = run_on(disk, tmp_path)
    run, first = disk.path / "run", disk.path / "run" / "checkpoints" / "step-00000002"
    reading = [
        ("status", run),
        ("eval", "--checkpoint", run),
        ("eval", recipe),
        ("export", run, tmp_path / "out"),
        ("compare", first, run, "--page", tmp_path / "page.html"),
        ("train", recipe, f"run_dir={tmp_path}/next", f"checkpoint.finetune_from={run}"),
        ("tune", recipe),
    ]
    writing = [
        ("train", recipe),
        ("score", run, f"validation.sets.c={tmp_path}/train.jsonl"),
        ("report", run),
        ("sync", run),
        ("export", run, run / "out"),
        ("compare", first, run, "--page", run / "page.html"),
        ("demo", "--folder", run / "demo"),
    ]
    assert disk.run_ranks(1, command, "train", recipe)[0][0] == 0
    with read_only(disk.seen(run)) if how == "permissions" else nullcontext():
        disk.remount("ro" if how == "mount" else "rw")
        (endings,) = disk.run_ranks(1, commands, *reading, *writing)
        on_two = disk.run_ranks(2, commands, reading[1], *writing[:2])
    assert [status for status, _ in endings[: len(reading)]] == [0] * len(reading), endings
    assert [ends[0][0] for ends in on_two] == [0, 0]
    for ending in [*endings[len(reading) :], *on_two[0][1:], *on_two[1][1:]]:
        assert_names(ending, run, READ_ONLY if how == "mount" else DENIED)
    assert (tmp_path / "out").stat().st_mode & 0o200


def export_into_more_and_more_space(disk, run, flags):
    endings, out = [], disk.path / "out"
    for pages in (*range(10), *range(10, 200, 8)):
        disk.fill(leave=pages * PAGE)
        endings.append(command("export", run, out, *flags))
        if out.exists():
            return endings
        assert [path.name for path in disk.path.iterdir()] == ["ballast"]


@pytest.mark.parametrize(
    ("family", "flags"), [("llama", []), ("llama", ["--adapter"]), ("gpt2", [])]
)
def test_an_export_that_fills_the_disk_leaves_nothing(disk, tmp_path, family, flags):
    write_model(tmp_path / "base", family)
    model = {"lora": {"rank": 8}} if flags else {}
    train(starting_from(tmp_path / "base", model, training={"train_iters": 1}))
    (endings,) = disk.run_ranks(1, export_into_more_and_more_space, disk, tmp_path / "run", flags)
    assert endings.pop()[0] == 0
    for ending in endings:
        assert_names(ending, disk.path / "out", FULL)
    assert any("model.safetensors" in message for _, message in endings)
    assert heldout("export", tmp_path / "run", tmp_path / "whole", *flags) == 0
    for path in (tmp_path / "whole").iterdir():
        assert path.read_bytes() == disk.seen(disk.path / "out" / path.name).read_bytes()


def test_the_other_commands_name_a_full_disk(disk, tmp_path):
    _, recipe = run_on(disk, tmp_path)
    run = disk.path / "run"
    score = ("score", run, f"validation.sets.c={tmp_path}/train.jsonl")
    disk.run_ranks(1, command, "train", recipe)
    report = disk.seen(run / "report.html").read_bytes()
    disk.fill()
    writing = [
        score,
        ("report", run),
        ("compare", run, run, "--page", disk.path / "page.html"),
        ("demo", "--folder", disk.path / "demo"),
        ("sync", run, "logging.tensorboard=true"),
    ]
    (endings,) = disk.run_ranks(1, commands, ("status", run), ("eval", recipe), *writing)
    assert [status for status, _ in endings[:2]] == [0, 0]
    for ending in [*endings[2:], *disk.run_ranks(2, command, *score)]:
        assert_names(ending, disk.path, FULL)
    assert disk.seen(run / "report.html").read_bytes() == report


def test_a_path_that_cannot_be_a_folder_is_named_with_the_reason(disk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where `compare` would write its page
    values = tiny(tmp_path)
    recipe, run = save(values, tmp_path / "recipe.yaml"), tmp_path / "run"
    train(values)
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to("unmounted/storage")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "closed").mkdir(0)
    causes = {
        "file": "Not a directory|File exists",
        "link": "is a link to unmounted/storage",
        "loop": "is a link to loop",
        "closed": DENIED,
        "n" * 256: "File name too long",
    }
    for name, cause in causes.items():
        path = tmp_path / name / "inside"
        writing = [
            ("train", recipe, f"run_dir={path}"),
            ("export", run, path),
            ("compare", run, run, "--page", path),
            ("demo", "--folder", path, "training.train_iters=1"),
        ]
        reading = [(name, path) for name in ("status", "report", "score", "sync")]
        reading += [("export", path, tmp_path / "out"), ("eval", "--checkpoint", path)]
        reading += [("eval", recipe, "--checkpoint", path), ("compare", run, path)]
        (endings,) = disk.run_ranks(1, commands, *writing, *reading)
        for ending in endings:
            assert_names(ending, tmp_path / name, "")
        assert all(re.search(cause, message) for _, message in endings[: len(writing)]), endings
    (tmp_path / "closed").chmod(0o700)


def train_from_python(values):
    try:
        Trainer(Recipe.model_validate(values)).train()
    except USER_ERRORS as error:
        return 1, str(error)
    return 0, ""


@pytest.mark.parametrize("name", ["checkpoints", "documents", "memory"])
def test_a_file_in_place_of_a_runs_folder_is_named_on_every_rank_and_kept(disk, tmp_path, name):
    values = tiny(tmp_path)
    path = tmp_path / "run" / name
    path.parent.mkdir()
    path.write_text("mine")
    for ending in disk.run_ranks(2, train_from_python, values):
        assert_names(ending, path, "")
    assert path.read_text() == "mine"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_weights_that_may_not_be_read_are_not_called_missing_or_damaged(disk, tmp_path, family):
    write_model(tmp_path / "base", family)
    values = starting_from(tmp_path / "base")
    (weights := tmp_path / "base" / "model.safetensors").chmod(0)
    for ending in disk.run_ranks(2, command, "eval", save(values, tmp_path / "recipe.yaml")):
        assert_names(ending, weights, DENIED)


def test_a_checkpoint_that_may_not_be_read_is_not_set_aside(disk, tmp_path):
    values = tiny(tmp_path)
    train(values)
    (shard,) = (tmp_path / "run").glob("checkpoints/step-00000004/*.safetensors")
    shard.chmod(0)
    for ending in disk.run_ranks(2, train_from_python, values):
        assert_names(ending, shard, DENIED)
    assert shard.exists()


def train_with_tmpdir(folder, values):
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    with redirect_stdout(io.StringIO()) as said:
        train(values)
    return said.getvalue()


def test_a_profile_that_does_not_fit_is_a_warning_and_leaves_no_half(disk, tmp_path):
    values = tiny(tmp_path, training={"profile": {"start": 2, "steps": 1}})
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "profile").symlink_to(disk.path)
    disk.fill(leave=8 * PAGE)
    (said,) = disk.run_ranks(1, train_with_tmpdir, tmp_path, values)
    assert re.search(f"Cannot write the profile: /.*json: {FULL}", said)
    assert [path.name for path in disk.seen(disk.path).iterdir()] == ["ballast"]


def test_a_profile_needs_no_room_in_the_temporary_folder(disk, tmp_path):
    values = tiny(tmp_path, training={"profile": {"start": 2, "steps": 1}})
    disk.fill(leave=8 * PAGE)
    disk.run_ranks(1, train_with_tmpdir, disk.path, values)
    (trace,) = (tmp_path / "run" / "profile").iterdir()
    assert trace.name == "rank-0.json" and json.loads(trace.read_text())["traceEvents"]
