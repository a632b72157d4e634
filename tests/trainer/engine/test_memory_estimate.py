"""The estimate of a rank's memory, against the tensors that real runs allocate."""

import math
import re
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from heldout.trainer import Recipe
from heldout.trainer.commands import check_memory
from heldout.trainer.commands.check_memory import RECENT_GPU, Estimator
from heldout.trainer.engine import rehearsal
from heldout.trainer.engine.batch_plan import BatchPlan
from heldout.trainer.engine.memory_estimate import Sizes, Trained, peak_memory
from heldout.trainer.model.architecture import Widths
from heldout.trainer.parallel.blocks import Execution
from heldout.trainer.parallel.layout import Layout
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from heldout.trainer.training.step import Stepper
from tests.ranks import run_ranks, try_ranks
from tests.runs import changed, records, save, texts, tiny, train, write_texts
from tests.stand_in.gpu import stand_in_gpu
from tests.trainer.command import heldout
from tests.trainer.saving.events import said

pytestmark = pytest.mark.slow

# What takes most of the memory: hidden size, MLP, layers, vocabulary, seq_len
SHAPES = {
    "weights": (128, 448, 4, 2000, 16),
    "activations": (32, 112, 4, 260, 256),
    "mixed": (96, 336, 4, 260, 64),
    "embedding": (64, 64, 2, 8000, 8),
    "logits": (32, 112, 4, 4000, 128),
}
LAYOUTS = {
    "alone": (1, {}),
    "fsdp": (4, {}),
    "replicated": (2, {"dp_replicate": 2}),
    "tp-fsdp": (4, {"tp": 2}),
    "pp-fsdp": (4, {"pp": 2}),
    "tp-pp": (4, {"tp": 2, "pp": 2}),
    "cp": (4, {"cp": 4}),
    "cp-pp": (4, {"cp": 2, "pp": 2}),
    "interleaved": (2, {"pp": 2, "virtual_stages": 2}),
}


def sized(folder, shape, ranks, parallelism, micro_steps, **training):
    *sizes, seq_len = SHAPES[shape]
    keys = "hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"
    replicas = ranks // math.prod(parallelism.get(axis, 1) for axis in ("tp", "cp", "pp"))
    batch = {"micro_batch_size": 2, "global_batch_size": 2 * replicas * micro_steps}
    return tiny(
        folder,
        model=dict(zip(keys, sizes, strict=True)),
        data={"seq_len": seq_len, "train": write_texts(folder / "t.jsonl", texts(99, longest=300))},
        training={"train_iters": 2, "compile": False, **batch, **training},
        validation={"sets": ..., "eval_interval": ..., "eval_micro_batch_size": 1},
        parallelism=parallelism,
        checkpoint={"async_save": False},
    )


def estimated(values, ranks):
    job = plan_job(Recipe.model_validate(values), ranks, UserParts(), training=True)
    estimator = Estimator(job, job.model_spec.build())
    return estimator.at(job.layout, job.execution(RECENT_GPU), job.train_plan).peaks


def _by_operators(values, memory=2**40):
    with stand_in_gpu(memory=memory) as gpu:
        train(values)
    return gpu.allocations.peak


def _by_profiler(values):
    """Compiled code is seen only by the allocator. Its second step, over what was there before."""
    step, peaks = Stepper.step, []

    def profiled(stepper, state):
        if state.step == 0:
            return step(stepper, state)
        with torch.profiler.profile(profile_memory=True) as profile:
            records = step(stepper, state)
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        held = sum(getattr(t, "_local_tensor", t).nbytes for t in stepper.engine.tensors().values())
        peaks.append(held + max(accumulate(changes)))
        return records

    with stand_in_gpu(backend="inductor"), patch.object(Stepper, "step", profiled):
        train(values)
    return peaks[0]


def tracked(values, ranks):
    """The peak of each pipeline rank."""
    measure = _by_profiler if values["training"]["compile"] else _by_operators
    peaks = run_ranks(ranks, measure, values, deadline=500)
    each = ranks // values["parallelism"].get("pp", 1)
    return [max(peaks[first : first + each]) for first in range(0, ranks, each)]


@pytest.mark.parametrize(
    ("layout", "shape", "micro_steps", "training"),
    [
        ("alone", "weights", 2, {}),
        ("alone", "activations", 1, {"precision": "fp32"}),
        ("alone", "logits", 1, {"activation_checkpointing": "full"}),
        pytest.param("alone", "activations", 2, {"compile": True}, marks=pytest.mark.exhaustive),
        ("fsdp", "weights", 1, {"activation_checkpointing": "full"}),
        ("replicated", "weights", 2, {}),
        ("tp-fsdp", "activations", 2, {"activation_checkpointing": "selective"}),
        ("pp-fsdp", "logits", 2, {}),
        pytest.param("cp", "activations", 2, {}, marks=pytest.mark.exhaustive),
        ("cp-pp", "activations", 2, {"precision": "fp32"}),
        ("tp-pp", "embedding", 3, {}),
        ("interleaved", "activations", 6, {"activation_checkpointing": "selective"}),
    ],
    ids=str,
)
def test_each_ranks_estimate_is_within_15_percent(tmp_path, layout, shape, micro_steps, training):
    ranks, parallelism = LAYOUTS[layout]
    values = sized(tmp_path, shape, ranks, parallelism, micro_steps, **training)
    totals = [peak.total for peak in estimated(values, ranks)]
    assert totals == pytest.approx(tracked(values, ranks), rel=0.15)


@pytest.mark.parametrize(
    ("layout", "shape", "model"),
    [
        ("alone", "weights", {"lora": {"rank": 2}}),
        ("alone", "logits", {"lora": {"rank": 2}}),
        ("alone", "embedding", {"lora": {"rank": 2}, "add_tokens": "<a>"}),
        ("fsdp", "weights", {"lora": {"rank": 2}}),
        pytest.param("tp-pp", "mixed", {"lora": {"rank": 2}}, marks=pytest.mark.exhaustive),
        ("replicated", "weights", {"freeze": "*.mlp.*"}),
    ],
    ids=str,
)
def test_the_estimate_allows_for_frozen_weights(tmp_path, layout, shape, model):
    ranks, parallelism = LAYOUTS[layout]
    values = changed(sized(tmp_path, shape, ranks, parallelism, 2), model=model)
    totals = [peak.total for peak in estimated(values, ranks)]
    assert totals == pytest.approx(tracked(values, ranks), rel=0.15)


def test_ep_divides_the_gathered_experts_and_leaves_the_shards_as_large():
    widths = Widths(100, 8, 8, 8, 8, 16, head_norms=False, whole_scores=False, native=True)
    sizes = Sizes(widths, 3, 1e6 + 500, 1600, Trained(1, 1, True, False), 1, 4, 1, 1e6)
    whole, divided = (
        peak_memory(sizes, Layout(4, ep=ep), BatchPlan(4, 4, 4), Execution(), 0) for ep in (1, 4)
    )
    assert whole.state == divided.state == 3 * 4 * (3 * (1e6 + 500) + 1600) / 4
    gradient_shards = whole.state / 3
    assert divided.working - gradient_shards < 0.3 * (whole.working - gradient_shards)


def checked(capsys, *arguments, status=0):
    assert heldout("check", *arguments) == status
    return said(capsys)


def test_the_layout_that_check_suggests_fits_where_the_recipes_own_does_not(tmp_path, capsys):
    values = sized(tmp_path, "activations", 2, {}, 1, micro_batch_size=4, global_batch_size=8)
    memory, recipe = 2_500_000, save(values, tmp_path / "recipe.yaml")
    with patch.object(check_memory, "OUTSIDE_TORCH", 0):
        text = checked(capsys, recipe, "--world-size", 2, "--gpu-memory", memory / 1e9, status=1)
    assert "that does not fit" in text
    overrides = re.findall(r"\S+=\S+", text.partition("This does")[2])
    assert all(outcome.exit_code for outcome in try_ranks(2, _by_operators, values, memory))
    suggested = Recipe.load(recipe, overrides).resolved()
    assert max(run_ranks(2, _by_operators, suggested, memory)) < memory
    assert records(suggested, "train")[-1]["consumed_samples"] == 16


@pytest.mark.parametrize(
    ("recipe", "ranks", "override", "remedy"),
    [
        ("70b-64-gpus", 64, "training.micro_batch_size=64", "of 2: training.micro_batch_size=auto"),
        ("70b", 8, "seed=0", "Nothing fits on 8 rank(s). This does"),
    ],
)
def test_check_suggests_the_least_change(monkeypatch, capsys, recipe, ranks, override, remedy):
    monkeypatch.chdir(Path(__file__).parents[3])
    given = f"recipes/llama-{recipe}.yaml", "data.tokenizer=bytes", "--gpu-memory", 80, override
    text = checked(capsys, *given, "--world-size", ranks, status=1)
    assert remedy in text
    suggested = text.rpartition(": ")[2].split()
    same_ranks = [] if "--world-size" in suggested else ["--world-size", ranks]
    assert "That fits" in checked(capsys, *given, *same_ranks, *suggested)


@pytest.mark.parametrize(
    ("typed", "gb"), [("16", 16), ("16GB", 16), ("16 gb", 16), ("15GiB", 16.1), ("15360MiB", 16.1)]
)
def test_a_cards_memory_is_read_as_people_type_it(tmp_path, capsys, typed, gb):
    recipe = save(tiny(tmp_path), tmp_path / "recipe.yaml")
    assert f"can have of {gb:.1f} GB" in checked(capsys, recipe, "--gpu-memory", typed)


@pytest.mark.parametrize("typed", ["T4", "16384", "0", "inf", ""])
def test_what_is_no_cards_memory_is_refused_with_an_example(tmp_path, capsys, typed):
    recipe = save(tiny(tmp_path), tmp_path / "recipe.yaml")
    assert "as in 80GB" in checked(capsys, recipe, "--gpu-memory", typed, status=1)


def test_check_suggests_cp_for_a_row_that_fits_in_no_other_way(tmp_path, capsys):
    model = {"num_key_value_heads": 1, "num_hidden_layers": 1}  # so neither TP nor PP can help
    model["hidden_size"] = 32
    values = tiny(tmp_path, model=model, training={"global_batch_size": 1})
    values["data"] |= {"seq_len": 2048, "train": write_texts(tmp_path / "l.jsonl", ["ab" * 2048])}
    third = estimated(values, 4)[0].total / 3 / (1 - rehearsal.HEADROOM)
    given = save(values, tmp_path / "recipe.yaml"), "--world-size", 4, "--gpu-memory", third / 1e9
    with patch.object(check_memory, "OUTSIDE_TORCH", 0):
        assert "parallelism.cp=4" in checked(capsys, *given, status=1)
        assert "That fits" in checked(capsys, *given, "parallelism.cp=4")


def test_check_says_when_no_layout_fits_or_nothing_is_trained(tmp_path, capsys):
    recipe = save(tiny(tmp_path), tmp_path / "recipe.yaml")
    assert "Nothing fits on up to 64" in checked(capsys, recipe, "--gpu-memory", 0.5, status=1)
    only_scoring = recipe, "validation.skip_train=true", "--gpu-memory", 80
    assert "no estimate, because nothing is trained" in checked(capsys, *only_scoring)


def _peaks_of_the_search_and_the_run(values):
    with stand_in_gpu(memory=2**40) as gpu, patch.object(rehearsal, "HEADROOM", 0):
        searched, reset = [], gpu.reset_peak_memory_stats
        gpu.reset_peak_memory_stats = lambda at: (searched.append(gpu.allocations.peak), reset(at))
        train(values)
    return searched[0], gpu.allocations.peak


@pytest.mark.parametrize(
    "layout", ["tp-fsdp", "interleaved", pytest.param("cp-pp", marks=pytest.mark.exhaustive)]
)
def test_the_search_takes_what_the_run_will_to_within_its_headroom(tmp_path, layout):
    ranks, parallelism = LAYOUTS[layout]
    values = sized(tmp_path, "mixed", ranks, parallelism, 4, micro_batch_size="auto")
    for searched, run in run_ranks(ranks, _peaks_of_the_search_and_the_run, values):
        assert searched >= (1 - rehearsal.HEADROOM) * run
