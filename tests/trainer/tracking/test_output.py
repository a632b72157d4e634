"""Text that would drive a terminal is shown as text, by every way that leads to one."""

import io
import json
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.table import Table
from rich.text import Text

from heldout.trainer import DataError, Recipe, RunError
from heldout.trainer.tracking.console import Console
from tests.runs import records, save, texts, tiny, train, write_texts
from tests.trainer.command import heldout

pytestmark = pytest.mark.usefixtures("redirected")

NAME = "\x1b]0;t\x07\r\x7f\x9b\u202e[red]"
SHOWN = r"\x1b]0;t\x07\r\x7f\x9b\u202e[red]"
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def output(capfd, *arguments, status=0):
    capfd.readouterr()
    assert heldout(*arguments) == status
    shown = "".join(capfd.readouterr())
    assert not CONTROL.search(shown)
    return shown


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["status", NAME + "\udcff"], 1),
        (["train", NAME], 1),
        (["eval", f"{NAME}=1"], 1),
        ([NAME], 2),
        ([f"--{NAME}"], 2),
        (["status", f"--{NAME}"], 2),
        (["status", "run", NAME], 2),
    ],
)
def test_an_error_shows_an_argument_as_text(capfd, monkeypatch, arguments, status):
    monkeypatch.setattr("typer.rich_utils.COLOR_SYSTEM", None)  # which CI's variables turn on
    shown = output(capfd, *arguments, status=status)
    assert r"\x1b]0;t" in shown and r"\x7f\x9b\u202e[red]" in shown


def test_a_terminal_gets_its_colours_but_not_those_of_a_name(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    console, table = Console(), Table(NAME, "n", box=None)
    table.add_row(NAME, "1")
    table.add_row(Text("\x1b[2J"), "2")
    console.say(NAME, "bold")
    console.table(table)
    console.scoring("\x1b[2J\n[red]", 1, 2)
    console.close()
    shown = capsys.readouterr().out
    assert f"\x1b[1m{SHOWN}\x1b[0m" in shown and r"\x1b[2J\n[red]" in shown
    assert shown.count(SHOWN) == 3 and "\x1b[2J" not in shown and "\x1b]" not in shown
    first, second = shown.splitlines()[2:4]
    assert first.rindex("1") == second.rindex("2") == len(f" {SHOWN}  ")


def test_a_terminal_that_is_not_utf8_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "latin-1"))
    Console().say("é → 中 \udcff")
    assert sys.stdout.buffer.getvalue() == b"\xe9 \\u2192 \\u4e2d \\udcff\n"


def test_what_libraries_and_python_print_is_text_but_a_download_bar_is_redrawn():
    program = f"""
import logging, sys, tqdm, warnings
from heldout.trainer.tracking.output import guard_output
guard_output()
name = {NAME!r}
print("\\r" + name)
warnings.warn(name)
logging.getLogger("library").warning(name)
list(tqdm.trange(2, desc=name))
raise ValueError(name)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert done.stdout.decode() == rf"\r{SHOWN}" + "\n"
    shown = done.stderr.decode()
    assert f"UserWarning: {SHOWN}\n{SHOWN}\n\r{SHOWN}" in shown
    assert shown.endswith(f"ValueError: {SHOWN}\n") and set(CONTROL.findall(shown)) == {"\r"}


def test_a_python_callers_traceback_shows_a_file_name_as_text(tmp_path):
    (path := tmp_path / f"{NAME}.jsonl").write_text("{broken\n")
    with pytest.raises(DataError) as raised:
        train(tiny(tmp_path, data={"train": str(path)}))
    assert SHOWN in str(raised.value)
    assert not CONTROL.search("".join(traceback.format_exception(raised.value)))


@pytest.mark.slow
def test_every_command_shows_names_as_text_and_json_keeps_them(tmp_path, capfd):
    values = tiny(folder := tmp_path / NAME, training={"train_iters": 2})
    write_texts(values["data"]["train"], [NAME, "", *texts(40)])
    write_texts(values["validation"]["sets"]["a"], [NAME, "a", "b"])
    values["validation"]["samples"] = {"prompts": ["\x1b[2J"], "max_new_tokens": 4}
    recipe, run_dir = folder / "recipe.yaml", values["run_dir"]
    save(values, recipe)
    for arguments in (
        ["check", recipe],
        ["train", recipe],
        ["eval", recipe],
        ["score", run_dir],
        ["status", run_dir],
        ["report", run_dir],
        ["export", run_dir, folder / "model"],
        ["compare", run_dir, folder / "model", "--page", folder / "page.html"],
    ):
        assert SHOWN in output(capfd, *arguments), arguments
    assert records(values, "sample")[0]["prompt"] == "\x1b[2J"
    summary = json.loads(output(capfd, "status", run_dir, "--json"))
    assert summary["newest_checkpoint"]["path"].startswith(run_dir)


def test_a_python_caller_sees_a_key_s_name_as_text():
    with pytest.raises(RunError, match=r"a\\x1b\[2J") as raised:
        Recipe.load(None, ["data.seq_len=8", "a\x1b[2J=1"])
    assert "\x1b" not in str(raised.value)


def test_a_file_whose_name_is_not_utf8_is_trained_on_and_scored(tmp_path, capfd):
    (folder := tmp_path / "latin").mkdir()
    write_texts(folder / os.fsdecode(b"caf\xe9.jsonl"), texts(5))
    values = tiny(tmp_path, data={"train": str(folder)}, validation={"sets": {"a": str(folder)}})
    for command in ("prepare", "check", "train"):
        assert heldout(command, save(values, tmp_path / "recipe.yaml")) == 0
    assert heldout("cache") == 0
    assert "caf\\xe9.jsonl:1" in capfd.readouterr().out
    assert records(values, "validation")[-1]["documents"] == 5


def test_a_programs_own_stdout_needs_only_write_and_flush(monkeypatch):
    def flush():
        raise BrokenPipeError

    written = []
    monkeypatch.setattr(sys, "stdout", SimpleNamespace(write=written.append, flush=flush))
    Console().say("é")
    assert "".join(written) == "é\n"


def test_a_warning_that_stdout_cannot_take_goes_to_stderr(capsys, monkeypatch):
    with Path("/dev/full").open("w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        Console().warn("set aside")
    assert capsys.readouterr().err == "warning: set aside\n"
