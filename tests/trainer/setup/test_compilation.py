"""What `training.compile: auto` comes to on a CPU, and that a run keeps it."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from heldout.trainer import Recipe
from heldout.trainer.commands.demo import write_demo
from heldout.trainer.commands.tune import tune
from heldout.trainer.devices.cpu import Cpu
from heldout.trainer.devices.cpu_compiler import why_compiling_fails
from heldout.trainer.setup import compilation, compile_rule
from heldout.trainer.setup.compile_rule import PlannedWork
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from tests.ranks import run_ranks
from tests.runs import changed, evaluate, save, tiny, train
from tests.stand_in.gpu import stand_in_gpu
from tests.trainer.command import heldout
from tests.trainer.commands.scoring import score
from tests.trainer.model.folders import starting_from, write_model
from tests.trainer.saving.events import my_rank, said

# The tiny model has 2 × (768 + 1,152) + 259 × 16 weights in matmuls, and a step has 128 tokens.
TINY_STEP = (6 * 7984 + 6 * 2 * 16 * 16) * 128
# A step of 3.3408e9 FLOPs, of which 3e13 are just under 8,980.
LARGE_STEPS = {"global_batch_size": 4096, "train_iters": 10**6}


@pytest.mark.parametrize(
    ("steps", "ranks", "repays"),
    [(8, 1, False), (82, 1, False), (83, 1, True), (83, 2, False), (166, 2, True)],
)
def test_the_benchmark_s_model_repays_compiling_from_83_steps_on_each_rank(steps, ranks, repays):
    assert PlannedWork(176_947_200, 2048, steps, ranks).repays_compiling is repays


def repays(values, user=None):
    job = plan_job(Recipe.model_validate(values), 1, user or UserParts(), training=True)
    return job.repays_compiling(Cpu.defaults)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"validation": ...}, True),
        ({"training": {"train_iters": ..., "train_tokens": "1B"}}, True),
        ({"training": {"train_iters": ..., "epochs": 1}}, False),
        ({"training": {"train_iters": 8980}, "model": {"lora": {"rank": 2}}}, True),
        ({"training": {"train_iters": 8979}}, False),
        ({"training": {"train_iters": 10**18, "global_batch_size": 8}}, False),
        ({"training": {"precision": "bf16"}}, True),
        ({"training": {"precision": "float64"}}, False),
    ],
    ids=str,
)
def test_a_recipe_repays_compiling_by_its_planned_training(tmp_path, changes, expected):
    assert repays(changed(tiny(tmp_path, training=LARGE_STEPS), **changes)) is expected


def test_a_user_s_module_or_loader_is_not_compiled_unasked(tmp_path):
    values = tiny(tmp_path, training=LARGE_STEPS)
    module = torch.nn.Sequential(torch.nn.Embedding(259, 64), torch.nn.Linear(64, 259))
    assert not repays(changed(values, model=...), UserParts(module))
    assert not repays(changed(values, data={"train": ...}), UserParts(train_loader=[]))


@pytest.mark.slow
def test_the_demo_is_too_short(tmp_path):
    assert not repays(Recipe.load(write_demo(tmp_path)).resolved())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "expected"), [("olmo2", True), ("mixtral", False), ("bloom", False)]
)
def test_a_transformers_model_is_compiled_only_if_its_shapes_are_fixed(tmp_path, family, expected):
    write_model(tmp_path / "model", family)
    assert repays(starting_from(tmp_path / "model", training=LARGE_STEPS)) is expected


@contextmanager
def long_from(steps, problem=None):
    """Makes a tiny run of `steps` long. Yields a function that says whether a job compiled.

    `torch.compile` only notes its calls here. `test_engine.py` has runs that really compile.
    """
    compiled = []

    def compiles(job, *args):
        compiled.clear()
        job(*args)
        return bool(compiled)

    with (
        patch.object(compile_rule, "FLOPS_THAT_REPAY", steps * TINY_STEP),
        patch.object(compile_rule, "FLOPS_OF_SMALLEST_STEP", 0),
        patch.object(compilation, "why_compiling_fails", lambda: problem),
        patch.object(torch, "compile", lambda function, **_: compiled.append(function) or function),
    ):
        yield compiles


def lasting(values, steps, **training):
    return changed(values, training={"train_iters": steps, **training})


@pytest.fixture
def values(tmp_path):
    """Each start takes one step."""
    return tiny(tmp_path, training={"exit_interval": 1, "micro_batch_size": 8})


@pytest.mark.slow
def test_a_compiled_run_stays_so_when_it_is_shortened_branched_or_scored(values, tmp_path):
    branch = changed(values, run_dir=tmp_path / "b", checkpoint={"branch_from": values["run_dir"]})
    second = changed(
        values, run_dir=tmp_path / "c", checkpoint={"finetune_from": values["run_dir"]}
    )
    with long_from(10) as compiles:
        assert compiles(train, lasting(values, 10))
        assert not compiles(train, lasting(values, 10, compile=False))
        assert compiles(train, lasting(values, 4))
        assert compiles(train, lasting(branch, 4))
        assert compiles(evaluate, values)
        assert compiles(
            score, changed(values, validation={"sets": {"new": values["data"]["train"]}})
        )
        assert compiles(tune, Recipe.model_validate(lasting(values, 10)))
        assert not compiles(train, lasting(second, 4))  # a new run chooses for itself


@pytest.mark.slow
def test_an_uncompiled_run_stays_so_when_it_is_lengthened(values, capsys):
    with long_from(10) as compiles:
        assert not compiles(train, lasting(values, 9))
        assert "compil" not in said(capsys).replace(values["run_dir"], "")
        assert compiles(train, lasting(values, 9, compile=True))
        assert not compiles(train, lasting(values, 100))
    assert said(capsys).count("This run began uncompiled, and stays so") == 1


@pytest.mark.slow
def test_a_run_goes_on_without_a_compiler_and_says_so(values, tmp_path, capsys):
    other = changed(values, run_dir=tmp_path / "other")
    with long_from(4) as compiles:
        assert compiles(train, values)
    with long_from(4, "no g++") as compiles:
        assert not compiles(train, values)
        assert "This run is compiled, but torch.compile fails here (no g++)" in said(capsys)
        assert not compiles(train, other)
        assert "fails here (no g++), so it stays uncompiled" in said(capsys)
    with long_from(4) as compiles:
        assert compiles(train, values) and not compiles(train, other)


@pytest.mark.slow
def test_each_kind_of_device_has_its_own_choice(values, capsys):
    with stand_in_gpu(), long_from(10) as compiles:
        assert compiles(train, values)
    with long_from(10) as compiles:
        assert not compiles(train, values)
        assert "comes from a GPU, so training.compile: auto is chosen anew" in said(capsys)
        assert not compiles(train, lasting(values, 100))
        assert "chosen anew" not in said(capsys)


@pytest.mark.slow
def test_a_released_run_stays_uncompiled_with_one_warning(tmp_path, monkeypatch, capsys):
    fixture = Path(__file__).parents[2] / "fixtures" / "released" / "text"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "text"))
    with long_from(0) as compiles:
        for _ in range(2):  # the second time from a checkpoint of this version
            assert not compiles(heldout, "train", "recipe.yaml", "training.exit_interval=1")
            output = said(capsys)
            assert output.count("earlier heldout") == output.count("would be compiled") == 1
            assert "began uncompiled" not in output


def _on_two_ranks(values, folder):
    other = changed(values, run_dir=folder / "other")
    with long_from(4) as compiles:  # of which each rank has half
        resumed = compiles(train, values)
        new = compiles(train, changed(values, run_dir=folder / "new"))
    with long_from(1, "no g++" if my_rank() else None) as compiles:
        return resumed, new, compiles(train, other)


@pytest.mark.slow
def test_another_layout_keeps_the_choice_and_all_ranks_need_a_compiler(values, tmp_path):
    with long_from(4) as compiles:
        assert compiles(train, values)
    assert run_ranks(2, _on_two_ranks, values, tmp_path) == [(True, False, False)] * 2


def _trial_with(compiler):
    from torch._inductor import config

    config.cpp.cxx = (compiler,)  # it has already read CXX in the fork server
    return why_compiling_fails()


@pytest.mark.slow
def test_the_trial_tells_of_a_missing_compiler_or_header_in_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    (absent,) = run_ranks(1, _trial_with, str(tmp_path / "absent"))
    assert "No working C++ compiler" in absent and "\n" not in absent

    (compiler := tmp_path / "g++").write_text(
        '#!/bin/sh\ncase $1 in --version | -v) exec g++ "$1" ;; esac\n'
        'echo "main.cpp:1:10: fatal error: Python.h: No such file or directory"; exit 1\n'
    )
    compiler.chmod(0o755)
    assert run_ranks(1, _trial_with, str(compiler)) == ["Python.h: No such file or directory"]


@pytest.mark.slow
def test_tune_times_what_the_run_would_do_and_compare_compiles_neither_side(values, tmp_path):
    values = changed(values, training={"global_batch_size": 2, "micro_batch_size": 1})
    recipe, run_dir = save(values, tmp_path / "recipe.yaml"), values["run_dir"]

    def command(*arguments):
        assert heldout(*arguments) == 0

    with long_from(10) as compiles:
        assert not compiles(command, "tune", recipe)
    with long_from(1) as compiles:
        assert compiles(command, "tune", recipe) and compiles(train, values)
        assert not compiles(command, "compare", run_dir, run_dir)


@pytest.mark.parametrize(("steps", "outcome"), [(4, "compiled"), (5, "not compiled")])
def test_check_says_whether_a_cpu_would_compile(values, tmp_path, capsys, steps, outcome):
    with long_from(steps):
        assert heldout("check", save(values, tmp_path / "recipe.yaml")) == 0
    assert f"On a CPU: {outcome}" in said(capsys)
