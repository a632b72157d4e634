"""Training against a plain PyTorch loop on transformers' Llama, which shares no code with it."""

import json
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from transformers import LlamaConfig, LlamaForCausalLM

from heldout.trainer import Recipe, Trainer
from heldout.trainer.setup.job import UserParts
from heldout.trainer.setup.planning import plan_job
from tests.ranks import run_ranks
from tests.runs import BOS, EOS, SIZES, assert_same_run, changed, records, tensors, tiny, train

STEPS, BATCH, LR = 5, 8, 1e-2


def pretrained(folder, tied, **changes):
    torch.manual_seed(0)
    config = LlamaConfig(**SIZES, tie_word_embeddings=tied, bos_token_id=BOS, eos_token_id=EOS)
    model = LlamaForCausalLM(config)
    model.save_pretrained(folder / "model")
    values = tiny(folder, training={"train_iters": STEPS}, optimizer={"schedule": "linear"})
    values["model"] = {"from_pretrained": str(folder / "model")}
    return model, changed(values, **changes)


def plain_loop(model, batches, clip=1.0):
    """Each batch is a list of (inputs, targets), every one run on its own."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / len(batches))
    history = []
    for batch in batches:
        logits = torch.cat([model(inputs[None]).logits[0] for inputs, _ in batch])
        loss = F.cross_entropy(logits, torch.cat([targets for _, targets in batch]))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        history += [loss.item(), norm.item(), schedule.get_last_lr()[0]]
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return history


def documents_of_each_step(values, masked):
    rows = plan_job(Recipe.model_validate(values), 1, UserParts(), training=True).train_rows
    for step in range(STEPS):
        batch = []
        for row in (rows[step * BATCH + index] for index in range(BATCH)):
            starts = [
                i for i, token in enumerate(row.inputs) if i == 0 or (masked and token == BOS)
            ]
            for a, b in pairwise([*starts, len(row.inputs)]):
                batch.append((torch.tensor(row.inputs[a:b]), torch.tensor(row.targets[a:b])))
        yield batch


def history(values):
    return [r[key] for r in records(values, "train") for key in ("loss", "grad_norm", "lr")]


@pytest.mark.parametrize(
    ("ranks", "tied", "masked", "clip"),
    [
        (1, True, True, 1.0),
        (1, False, False, 0),
        pytest.param(3, False, True, 1.0, marks=pytest.mark.slow),
    ],
)
def test_training_equals_a_plain_pytorch_loop(tmp_path, ranks, tied, masked, clip):
    model, values = pretrained(
        tmp_path,
        tied,
        data={"mask_documents": masked},
        training={"micro_batch_size": 2},
        optimizer={"grad_clip": clip},
    )
    train(values, ranks)
    expected = plain_loop(model, list(documents_of_each_step(values, masked)), clip or torch.inf)
    assert history(values) == pytest.approx(expected, abs=1e-5)
    assert [r["tokens"] for r in records(values, "train")] == [BATCH * 16] * STEPS
    torch.testing.assert_close(tensors(values)["model.norm.weight"], model.model.norm.weight.data)


@pytest.mark.parametrize("micro_batch_size", [1, 2])
def test_rows_of_one_and_nine_targets_weigh_by_their_targets(tmp_path, micro_batch_size):
    training = {"train_iters": 1, "global_batch_size": 2, "micro_batch_size": micro_batch_size}
    model, values = pretrained(tmp_path, False, data={"train": ...}, training=training)
    inputs, targets = torch.arange(18).view(2, 9), torch.arange(1, 19).view(2, 9)
    targets[0, 1:] = -100
    Trainer(Recipe.model_validate(values), train_loader=[(inputs, targets)]).train()
    expected = plain_loop(model, [list(zip(inputs, targets, strict=True))])
    assert history(values) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_records_come_at_log_points_with_speed_memory_and_time(tmp_path):
    every = tiny(tmp_path, training={"train_iters": 5})
    sparse = changed(every, run_dir=tmp_path / "sparse", training={"log_interval": 2})
    train(every)
    train(sparse)
    losses = {r["step"]: r["loss"] for r in records(every, "train")}
    logged = records(sparse, "train")
    assert [(r["step"], r["loss"]) for r in logged] == [(step, losses[step]) for step in (2, 4, 5)]
    assert min(logged[-1][key] for key in ("tokens_per_second", "mfu", "peak_memory_gb")) > 0
    assert set(logged[-1]["time_share"]) == {"validation", "data", "saving"}
    assert 0 < sum(logged[-1]["time_share"].values()) < 1


def test_profile_holds_the_chosen_steps(tmp_path):
    values = tiny(tmp_path, counts=(), training={"profile": {"start": 2, "steps": 2}})
    train(values)
    events = json.loads(Path(values["run_dir"], "profile/rank-0.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "_ChunkedCrossEntropy" for event in events) == 2


def train_compiled(values, backend):
    torch.compile = partial(torch.compile, backend=backend)
    train(values)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "parallelism", "recompute", "backend"),
    [
        (1, {}, "none", "inductor"),
        # aot_eager traces the same forward and backward graphs, and skips the C++ compiler.
        (2, {}, "full", "aot_eager"),
        # test_cuda_values.py compiles this layout too, with the other attention kernel.
        pytest.param(4, {"tp": 2, "pp": 2}, "selective", "aot_eager", marks=pytest.mark.exhaustive),
    ],
)
def test_compiled_run_equals_the_eager_one(tmp_path, ranks, parallelism, recompute, backend):
    eager = tiny(
        tmp_path, training={"micro_batch_size": 3}, validation={"eval_micro_batch_size": 3}
    )
    compiled = changed(
        eager,
        run_dir=tmp_path / "compiled",
        training={"compile": True, "activation_checkpointing": recompute},
        parallelism=parallelism,
    )
    train(eager)
    run_ranks(ranks, train_compiled, compiled, backend, deadline=400)
    assert_same_run(compiled, eager, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "kernels"), [("bf16", 3), ("fp32", 2)])
def test_nothing_is_compiled_again_after_the_first_round_and_step(
    tmp_path, monkeypatch, precision, kernels
):
    # Otherwise fp32's number of kernels depends on the processor.
    monkeypatch.setattr("heldout.trainer.devices.cpu._ONEDNN", False)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    values = tiny(
        tmp_path,
        training={"compile": True, "micro_batch_size": 3, "precision": precision},
        validation={"eval_micro_batch_size": 3, "eval_interval": 1},
    )
    values["validation"]["sets"]["a"] = {
        "path": values["validation"]["sets"]["a"],
        "eval_interval": 3,
    }
    graphs = []
    for steps in (1, 4):
        torch.compiler.reset()
        counters.clear()
        train(changed(values, run_dir=tmp_path / str(steps), training={"train_iters": steps}))
        graphs.append(counters["stats"]["unique_graphs"])
    # A block for training and one for scoring, shared by the layers, and the loss's kernels.
    assert graphs == [2 + kernels] * 2


@pytest.mark.slow
def test_validation_of_another_shape_leaves_training_compiled_for_its_own(tmp_path, monkeypatch):
    shapes = []

    def backend(graph, inputs):
        if torch.is_grad_enabled():
            fakes = [n.meta["example_value"] for n in graph.graph.find_nodes(op="placeholder")]
            shapes.extend(str(list(x.shape)) for x in fakes if getattr(x, "ndim", 0) == 3)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()
    training = {"compile": True, "micro_batch_size": 4, "train_iters": 1}
    train(tiny(tmp_path, training=training, validation={"eval_micro_batch_size": 3}))
    assert set(shapes) == {"[4, 16, 16]", "[4, 16, 2]"}  # hidden states, and each query's keys
