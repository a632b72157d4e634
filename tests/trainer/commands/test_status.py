import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from heldout.trainer.tracking.scores import scores_folder
from heldout.trainer.tracking.status_file import RunStatus
from tests.runs import changed, records, tiny, train
from tests.trainer.command import heldout
from tests.trainer.saving.events import before_step
from tests.trainer.tracking.task_records import NOTE, corpus_metric, sample, task
from tests.trainer.tracking.test_latest import score, write

RELEASED = Path(__file__).parents[2] / "fixtures/released/text/run"


@pytest.fixture
def status(capsys):
    def ask(run_dir, *flags):
        capsys.readouterr()
        assert heldout("status", run_dir, *flags) == 0
        out = capsys.readouterr().out
        return json.loads(out) if flags else out

    return ask


def named(summary):
    return {entry["set"]: entry for entry in summary["sets"]}


def with_options(values, **options):
    sets = values["validation"]["sets"]
    return changed(
        values, validation={"sets": sets | {n: {"path": sets[n]} | o for n, o in options.items()}}
    )


def test_a_released_run_shows_its_checkpoints_and_each_set_against_its_budget(status):
    checkpoint = RELEASED / "checkpoints/step-00000004"
    assert status(RELEASED).splitlines() == [
        "state   paused: it stopped at a checkpoint, and recorded no reason",
        "step    4 of 8, about 0:00:01 left once resumed",
        f"newest  {checkpoint}",
        f"best    {checkpoint} (both: 5.4381)",
        "budgets 0 of 1 over",
        "",
        "set           step    loss     change ± 95%  budget",
        "prose            4  5.2815  -0.4690 ±0.0975  -",
        "sums             4  5.5948  -0.3549 ±0.1318  0.5 within",
        "both (group)     4  5.4381  -0.4119 ±0.0655  -",
    ]


def test_tasks_show_their_values_and_samples_are_no_sets(tmp_path, status):
    scored = [task("quiz/acc", -0.25), task("sums/f1"), corpus_metric("wmt/bleu", 3.0)]
    write(tmp_path, [*scored, sample(50, '"kind": "task", "set": "x"')])
    write(scores_folder(tmp_path), [task("late/acc", step=25), sample(25, "late")])
    (tmp_path / "recipe.yaml").write_text("validation:\n  tasks:\n    huge:\n      task: mmlu\n")
    best = {"name": "sums/f1", "step": 25, "loss": -0.75, "value": 0.75, "metric": "f1"}
    counters = {"quiz/acc": 9, "samples/1": 0, "samples/2": 0}
    state = {"step": 50, "best": best, "consumed_valid_samples_per_set": counters}
    folder = shutil.copytree(
        RELEASED / "checkpoints/step-00000004", tmp_path / "checkpoints/step-00000050"
    )
    (folder / "state.json").write_text(json.dumps(state))
    assert set(named(status(tmp_path, "--json"))) == {"quiz/acc", "sums/f1", "wmt/bleu", "late/acc"}

    RunStatus(
        state="finished",
        step=50,
        scored_at={record["set"]: 50 for record in scored},
        budgets={"quiz/acc": 0.125, "sums/f1": 0.125},
        deferred=["late/acc", "huge/acc"],
    ).write(tmp_path)
    assert status(tmp_path).splitlines()[3:] == [
        "best    step 25, whose checkpoint is gone (sums/f1: 0.7500)",
        "budgets 1 of 2 over: quiz/acc",
        "",
        "set                                step   value     change ± 95%  budget",
        "quiz/acc                             50  0.6250  -0.2500 ±0.1250  0.125 over",
        "sums/f1                              50  0.6250  +0.2500 ±0.1250  0.125 within",
        "wmt/bleu                             50  0.6250          +3.0000  -",
        "late/acc (deferred)                  25  0.6250  +0.2500 ±0.1250  -",
        "huge/acc (deferred, no score yet)     -       -                -  -",
        f"wmt/bleu: {NOTE}",
    ]
    summary = status(tmp_path, "--json")
    assert {entry["kind"] for entry in summary["sets"]} == {"task"}
    wanted = {"value": 0.625, "metric": "acc", "higher_is_better": True, "loss": None}
    assert wanted.items() <= named(summary)["quiz/acc"].items()
    assert summary["best_checkpoint"]["value"] == 0.75


def test_it_imports_neither_torch_nor_scipy():
    command = [sys.executable, "-X", "importtime", "-m", "heldout.trainer", "status", RELEASED]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "paused" in done.stdout and "pydantic" in loaded
    assert loaded.isdisjoint({"torch", "scipy", "pyarrow", "transformers"})


def test_a_live_run_shows_each_sets_own_latest_round(tmp_path, status):
    values = tiny(tmp_path, optimizer={"lr": 10.0}, checkpoint={"keep_best": "a"})
    values = with_options(values, a={"max_regression": 0.1}, b={"eval_interval": 100})
    seen = []
    with before_step(4, lambda _: seen.append(status(values["run_dir"], "--json"))):
        train(values)
    (live,), a = seen, records(values, "validation", "a")[1]
    assert (live["state"], live["step"], live["train_iters"]) == ("alive", 3, 4)
    assert live["seconds_left"] is not None
    assert live["best_checkpoint"]["step"] == live["newest_checkpoint"]["step"] == 0
    assert (
        named(live)["a"].items() >= {"step": 2, "delta": a["delta"], "within_budget": False}.items()
    )
    assert named(live)["b"].items() >= {"step": 0, "delta": None, "within_budget": None}.items()

    ended = status(values["run_dir"], "--json")
    assert (ended["state"], ended["seconds_left"]) == ("finished", 0)
    assert (ended["best_checkpoint"]["step"], ended["newest_checkpoint"]["step"]) == (0, 4)
    assert "budgets 1 of 1 over: a\n" in status(values["run_dir"])


def test_a_resume_shows_the_recipes_present_sets_and_budgets(tmp_path, status):
    values = tiny(tmp_path, training={"exit_interval": 1}, validation={"eval_interval": 4})
    train(with_options(values, a={"max_regression": 0.1}))
    del values["validation"]["sets"]["b"]
    train(with_options(values, a={"max_regression": 0.5}))
    (a,) = status(values["run_dir"], "--json")["sets"]
    assert (a["set"], a["step"], a["max_regression"]) == ("a", 0, 0.5)


def test_deferred_and_added_sets_are_shown_with_or_without_a_score(tmp_path, status):
    values = with_options(tiny(tmp_path), b={"deferred": True, "max_regression": 0.25})
    train(values)
    run_dir = Path(values["run_dir"])
    assert status(run_dir).splitlines()[-1].startswith("b (deferred, no score yet)")

    added = [
        score(4, "b", loss=2.0, delta=0.5),
        score(4, "late", loss=3.0),
        score(0, "b", loss=1.5),
    ]
    write(scores_folder(run_dir), [*added, score(4, "a", loss=-1.0)])
    sets = named(status(run_dir, "--json"))
    trained = records(values, "validation", "a")[-1]["loss"]
    assert {name: sets[name]["loss"] for name in sets} == {"a": trained, "b": 2, "late": 3}
    assert (sets["b"]["deferred"], sets["b"]["within_budget"]) == (True, False)


@pytest.mark.parametrize(("state", "seconds"), [("alive", 70 * 4), ("paused", 100 * 4)])
def test_the_time_left_includes_validation_and_the_steps_to_redo(tmp_path, status, state, seconds):
    shares = {"validation": 0.375, "saving": 0.125, "data": 0.25}
    update = {"kind": "train", "tokens": 1000, "tokens_per_second": 500, "time_share": shares}
    compiling = update | {"step": 10, "tokens_per_second": 1}
    write(tmp_path, [compiling, update | {"step": 20}, update | {"step": 30}])
    RunStatus(state=state, train_iters=100, host="node-7", heartbeat=1e11).write(tmp_path)
    assert status(tmp_path, "--json")["seconds_left"] == seconds


def test_a_released_recipe_gives_its_budget_to_each_part_of_a_split_set(tmp_path, status):
    run_dir = shutil.copytree(RELEASED.parents[1] / "blend/run", tmp_path / "run")
    recipe = run_dir / "recipe.yaml"
    budgeted = recipe.read_text().replace(
        "      split_by:", "      max_regression: 0.5\n      split_by:"
    )
    recipe.write_text(budgeted)
    budgets = {name: s["max_regression"] for name, s in named(status(run_dir, "--json")).items()}
    assert budgets == {"chats": None, "topics/sea": 0.5, "topics/sky": 0.5}


def test_escape_characters_are_shown_as_text(tmp_path, status):
    write(tmp_path, [score(1, "[red]\x1b[2J\n", loss=1.0, delta=1.0, max_regression=0.5)])
    RunStatus(state="failed", reason="bad \x1b]0;title\x07").write(tmp_path)
    shown = status(tmp_path)
    assert "\n[red]\\x1b[2J\\n  " in shown and "bad \\x1b]0;title\\x07" in shown
    assert "over: [red]\\x1b[2J\\n\n" in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("name", "message"),
    [(".", "no run has begun here"), ("missing", "no such folder"), ("file", "not a folder")],
)
def test_what_is_not_a_run_gets_a_short_error(tmp_path, capsys, name, message):
    (tmp_path / "file").touch()
    assert heldout("status", tmp_path / name) == 1
    out, err = capsys.readouterr()
    assert out == "" and err.startswith(f"error: {tmp_path / name}: {message}")


def test_a_checkpoint_later_than_the_heartbeat_and_the_log_gives_the_step(tmp_path, status):
    shutil.copytree(RELEASED / "checkpoints", tmp_path / "checkpoints")
    RunStatus(state="paused", step=2).write(tmp_path)
    assert status(tmp_path, "--json")["step"] == 4
