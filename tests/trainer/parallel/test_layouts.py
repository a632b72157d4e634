"""Every layout gives one process's numbers."""

import pytest
import torch

from tests.runs import assert_same_run, changed, evaluate, records, state, tensors, tiny, train

pytestmark = pytest.mark.slow

TOLERANCES = {"float64": 1e-10, "fp32": 1e-5}
LAYOUTS = {
    "dp4": (4, {}),
    "tp4-dp2": (8, {"tp": 4}),
    "tp2-pp2-dp2": (8, {"tp": 2, "pp": 2}),
    "interleaved-pp2": (2, {"pp": 2, "virtual_stages": 2}),
    "hsdp-2x2": (4, {"dp_replicate": 2}),
}


def awkward(folder, precision="float64", named=True, **changes):
    """Tied embeddings, an odd vocabulary, five layers and a length that TP does not divide."""
    values = tiny(
        folder,
        counts=(9, 1, 4, 2, 3),
        model={"num_hidden_layers": 5, "num_key_value_heads": 4, "tie_word_embeddings": True},
        data={"seq_len": 15},
        training={"train_iters": 3, "global_batch_size": 7, "precision": precision},
    )
    if not named:
        values["validation"]["sets"] = list(values["validation"]["sets"].values())
    return changed(values, **changes)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """In float64 the sets are named, and in fp32 they go by index."""
    runs = {p: awkward(tmp_path_factory.mktemp(p), p, named=p == "float64") for p in TOLERANCES}
    for values in runs.values():
        train(values)
    return runs


@pytest.mark.parametrize(
    ("layout", "precision"),
    [*((layout, "float64") for layout in LAYOUTS), ("dp4", "fp32"), ("tp2-pp2-dp2", "fp32")],
)
def test_layout_gives_one_process_results(one_process, tmp_path, layout, precision):
    ranks, parallelism = LAYOUTS[layout]
    values = changed(one_process[precision], run_dir=tmp_path, parallelism=parallelism)
    train(values, ranks)
    assert len(records(values, "validation")) == 3 * 5
    assert_same_run(values, one_process[precision], TOLERANCES[precision])


@pytest.mark.parametrize(
    ("ranks", "parallelism", "recompute", "micro_batch_size"),
    [
        (1, {}, "selective", 3),
        (2, {"dp_replicate": 2}, "full", 1),
        pytest.param(4, {"dp_replicate": 2}, "selective", 1, marks=pytest.mark.exhaustive),
        pytest.param(4, {"tp": 2, "pp": 2}, "full", 2, marks=pytest.mark.exhaustive),
        (4, {"tp": 2, "pp": 2, "virtual_stages": 2}, "selective", 1),
        (6, {"pp": 3, "dp_replicate": 2}, "none", 4),
    ],
)
def test_recomputation_and_micro_batches_change_nothing(
    one_process, tmp_path, ranks, parallelism, recompute, micro_batch_size
):
    values = changed(
        one_process["float64"],
        run_dir=tmp_path,
        parallelism=parallelism,
        training={"activation_checkpointing": recompute, "micro_batch_size": micro_batch_size},
        validation={"eval_micro_batch_size": 3},
    )
    train(values, ranks)
    assert_same_run(values, one_process["float64"], 1e-10)


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", pytest.param("mistral", marks=pytest.mark.exhaustive)]
)
def test_each_family_trains_alike_under_tp_and_pp(tmp_path, family):
    model = {"model_type": family, "num_hidden_layers": 2, "tie_word_embeddings": False}
    model |= {
        "qwen3": {"head_dim": 6, "attention_bias": True},
        "mistral": {"sliding_window": 4},
    }.get(family, {})
    alone = awkward(tmp_path, model=model)
    spread = changed(alone, run_dir=tmp_path / "spread", parallelism={"tp": 2, "pp": 2})
    train(alone)
    train(spread, 4)
    assert_same_run(spread, alone, 1e-10)


def test_run_that_moves_between_layouts_is_the_same_run(tmp_path):
    whole = awkward(
        tmp_path,
        training={"train_iters": 5},
        validation={"eval_interval": 1, "eval_iters": 1, "eval_global_batch_size": 3},
    )
    train(whole)
    moving = changed(whole, run_dir=tmp_path / "moving", training={"exit_interval": 1})
    for ranks, parallelism in [
        (2, {}),
        (4, {"tp": 2}),
        (1, {}),
        (2, {"pp": 2, "virtual_stages": 2}),
        (4, {"dp_replicate": 2}),
    ]:
        train(changed(moving, parallelism=parallelism), ranks)
    assert_same_run(moving, whole, 1e-10)
    assert state(moving) == state(whole)


def test_embeddings_tied_across_stages_stay_equal(tmp_path):
    values = awkward(tmp_path, "fp32", training={"train_iters": 5}, parallelism={"pp": 2})
    trained = train(values, 2)
    assert "model.lm_head.weight" not in tensors(values)
    # Both stages now load the one stored copy: any drift between them would show in the loss.
    reloaded = evaluate(values, 2)
    assert {n: r["loss"] for n, r in reloaded.items()} == {n: r["loss"] for n, r in trained.items()}


@pytest.mark.parametrize(("ranks", "parallelism"), [(1, {}), (8, {"tp": 2, "pp": 2})])
def test_bf16_tracks_fp32_and_keeps_fp32_weights(one_process, tmp_path, ranks, parallelism):
    values = changed(
        one_process["fp32"],
        run_dir=tmp_path,
        parallelism=parallelism,
        training={"precision": "bf16"},
    )
    train(values, ranks)
    for ours, exact in zip(records(values), records(one_process["fp32"]), strict=True):
        assert ours["loss"] == pytest.approx(exact["loss"], abs=0.03)
        assert ours["loss"] != exact["loss"]
    assert {tensor.dtype for tensor in tensors(values, prefix="").values()} == {torch.float32}
