"""Commands that read a checkpoint of a run that goes on training and pruning."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from heldout.checkpointing import checkpoint as reading
from heldout.trainer.commands import evaluate as eval_command
from tests.runs import changed, records, tiny, train
from tests.trainer.command import heldout

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    """At step 2 of 4, keeping only its newest checkpoint."""
    values = tiny(tmp_path, checkpoint={"save_interval": 2, "keep_last": 1})
    train(changed(values, training={"exit_interval": 2}))
    return values


def finish_before(monkeypatch, module, name, values):
    real = getattr(module, name)

    def overtaken(*args, **options):
        monkeypatch.setattr(module, name, real)
        train(values)
        return real(*args, **options)

    monkeypatch.setattr(module, name, overtaken)


@pytest.mark.parametrize("when", ["starting", "verifying", "loading"])
def test_eval_scores_the_checkpoint_that_it_began_on(run, monkeypatch, capfd, when):
    path, moments = Path(run["run_dir"]), {"verifying": "verify", "loading": "read_into"}
    if when == "starting":
        path = path / "checkpoints" / "step-00000002"
        finish_before(monkeypatch, eval_command, "evaluate", run)
    else:
        finish_before(monkeypatch, reading, moments[when], run)
    assert heldout("eval", "--checkpoint", path, "--json") == 0
    scored = json.loads(capfd.readouterr().out.splitlines()[-2])
    assert [r["step"] for r in records(run, "validation", "a")] == [0, 2, 4]
    assert (scored["step"], scored["loss"]) == (2, records(run, "validation", "a")[1]["loss"])


def test_export_writes_the_checkpoint_that_it_began_on(run, monkeypatch, tmp_path):
    copy = shutil.copytree(run["run_dir"], tmp_path / "copy")
    assert heldout("export", copy, tmp_path / "undisturbed") == 0
    finish_before(monkeypatch, reading, "verify", run)
    assert heldout("export", run["run_dir"], tmp_path / "out") == 0
    assert records(run, "train")[-1]["step"] == 4
    ours, theirs = (load_file(tmp_path / n / "model.safetensors") for n in ("out", "undisturbed"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "--checkpoint", "a", "--checkpoint=b"], "use `heldout compare A B`"),
        (["export", "run", "out", "--step", "1", "--step", "2"], "--step takes one value"),
    ],
)
def test_an_option_that_is_given_two_values_is_refused(capsys, arguments, message):
    assert heldout(*arguments) == 1
    assert message in capsys.readouterr().err


def test_an_override_too_long_to_be_a_files_name_is_not_taken_for_a_recipe(run, capfd):
    groups = ", ".join(f"group{number}: [a]" for number in range(30))
    assert heldout("eval", f"validation.groups={{{groups}}}", "--checkpoint", run["run_dir"]) == 0
    assert "group29" in capfd.readouterr().out
