"""Measures a model's losses and gradients twice: with transformers alone, and through heldout.

The same few documents are the validation set and the training batch. Several share a row, one is
longer than a row, and the rows divide evenly among neither ranks nor micro-batches.
"""

import json
import random
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tiny_models import BOS, EOS, auto_class
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import AutoConfig

from heldout.data.rows.batch import Batch, LocalBatch
from heldout.trainer import Recipe
from heldout.trainer.engine.backoff import Backoff, Cap, CapFiles
from heldout.trainer.engine.engine import Engine
from heldout.trainer.engine.search import policy_of
from heldout.trainer.model.names import hugging_face_name
from heldout.trainer.parallel.joining import join
from heldout.trainer.parallel.layout import Layout
from heldout.trainer.parallel.mesh import Mesh
from heldout.trainer.parallel.world import World
from heldout.trainer.setup.engines import start_engine
from heldout.trainer.setup.job import Job, UserParts
from heldout.trainer.setup.planning import plan_job
from heldout.trainer.tracking.console import Console
from heldout.trainer.validation.scoring import Scorer

SEQ_LEN, TOLERANCE = 16, 1e-5
_LETTERS = random.Random(0)
TEXTS = ["".join(_LETTERS.choices("abcdefgh ijklmnop", k=n)) for n in (22, 8, 1, 2, 10, 12, 9, 5)]
ROWS = [[0], [1, 2], [3, 4, 5], [6], [7, 8]]  # of the training batch, as indices of windows
_CONNECTION = ExitStack()  # never closed: a rank lives until it is killed


@dataclass
class Measures:
    """What one rank found. Only rank 0 has the losses, and a pipeline rank has some gradients."""

    losses: dict[str, float]  # of the set, and of each document
    gradients: dict[str, Any]  # of the batch's mean loss, by transformers' names
    is_causal: bool = True
    packed: bool = False
    notes: list[str] = field(default_factory=list)


def _windows() -> list[tuple[int, Tensor, Tensor]]:
    """Returns each window's document, inputs and targets, by the scoring rule."""
    documents = [torch.tensor([BOS, *text.encode(), EOS]) for text in TEXTS]
    return [
        (index, inputs, targets)
        for index, ids in enumerate(documents)
        for inputs, targets in zip(ids[:-1].split(SEQ_LEN), ids[1:].split(SEQ_LEN), strict=True)
    ]


def _losses(nats: Any, targets: Any) -> dict[str, float]:
    each = {f"the loss of document {i}": float(loss) for i, loss in enumerate(nats / targets)}
    return {"the set's loss": float(nats.sum() / targets.sum())} | each


def reference(model_folder: Path) -> Measures:
    """Uses transformers alone, with eager attention and a forward pass for each window."""
    auto = auto_class(AutoConfig.from_pretrained(model_folder))
    model = auto.from_pretrained(model_folder, attn_implementation="eager", dtype=torch.float32)

    def logits(inputs: Tensor) -> Tensor:
        return model(input_ids=inputs[None], use_cache=False).logits[0]

    nats, counts = np.zeros((2, len(TEXTS)))
    with torch.no_grad():
        for document, inputs, targets in _windows():
            nats[document] += F.cross_entropy(logits(inputs).double(), targets, reduction="sum")
            counts[document] += len(targets)
        _, inputs, _ = _windows()[0]
        other_end = torch.cat([inputs[:7], inputs[7:] + 1])
        is_causal = torch.allclose(logits(inputs)[:7], logits(other_end)[:7], rtol=0, atol=1e-4)
    model.train()
    total = sum(F.cross_entropy(logits(x), y, reduction="sum") for _, x, y in _windows())
    (total / counts.sum()).backward()
    gradients = {name: _gradient(p).numpy() for name, p in model.named_parameters()}
    return Measures(_losses(nats, counts), gradients, is_causal)


def through_heldout(model_folder: Path, parallelism: dict[str, int]) -> Measures:
    """Scores the set and runs the batch as a run would. Every rank must call this."""
    world = _world()
    text = model_folder.parent / f"texts-{world.rank}.jsonl"
    text.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    recipe = {
        "run_dir": str(model_folder.parent / "run"),
        "model": {"from_pretrained": str(model_folder), "implementation": "transformers"},
        "data": {"train": str(text), "seq_len": SEQ_LEN, "cache_dir": str(text.with_suffix(""))},
        "training": {"train_iters": 1, "global_batch_size": len(ROWS), "micro_batch_size": 2}
        | {"precision": "fp32", "compile": False},
        "validation": {"sets": {"texts": str(text)}, "eval_micro_batch_size": 2},
        "parallelism": parallelism,
    }
    job = plan_job(Recipe.model_validate(recipe), world.size, UserParts(), training=True)
    job.model_spec.check_layout(mesh := _mesh(job.layout))
    engine = start_engine(job, mesh, None)
    return Measures(
        _score(job, engine),
        _train(job, engine),
        packed=job.model_spec.isolates_documents,
        notes=list(job.model_spec.notes),
    )


@cache
def _world() -> World:
    return _CONNECTION.enter_context(join(timedelta(minutes=10)))


@cache
def _mesh(layout: Layout) -> Mesh:
    return Mesh(_world(), layout)


def _score(job: Job, engine: Engine) -> dict[str, float]:
    plan, policy = job.eval_plan, policy_of(job.recipe.training)
    cap = Cap("", plan.micro_batch_size, tried=True)
    backoff = Backoff(plan, cap, policy, _world(), CapFiles("", None))
    scorer = Scorer(engine, backoff, Console(enabled=False), lambda: False, mix_sets=False)
    whole = scorer.score(job.file_sets, {})["texts"].whole
    return _losses(whole.nats, whole.targets) if _world().rank == 0 else {}


def _train(job: Job, engine: Engine) -> dict[str, Any]:
    windows, rows = _windows(), []
    for row in ROWS:
        _, inputs, targets = zip(*(windows[index] for index in row), strict=True)
        positions = [torch.arange(len(window)) for window in inputs]
        columns = {"inputs": inputs, "targets": targets, "positions": positions}
        rows.append(Batch.of({key: torch.cat(parts)[None] for key, parts in columns.items()}))
    plan, mesh = job.train_plan, engine.mesh
    mine = Batch.concatenate(rows[mesh.replica :: mesh.layout.replicas])
    engine.accumulate(LocalBatch(mine, plan.sizes(len(rows))), plan)
    count = sum(len(targets) for _, _, targets in windows)
    return {
        hugging_face_name(name): _gradient(parameter).numpy() / count
        for name, parameter in engine.model.parameters.items()
    }


@torch.no_grad()
def _gradient(parameter: Tensor) -> Tensor:
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return gradient.full_tensor() if isinstance(gradient, DTensor) else gradient


def largest_difference(ranks: list[Measures], expected: Measures) -> tuple[float, str]:
    """Returns the largest difference on any rank, and what it is in.

    A gradient's is relative to the tensor's largest value, if that is above 1. Anything that is
    missing, extra, misshapen or not a number differs infinitely.
    """
    losses = ranks[0].losses
    found = [(abs(losses.get(what, np.inf) - loss), what) for what, loss in expected.losses.items()]
    held = {name for rank in ranks for name in rank.gradients}
    found += [(np.inf, f"the name {name}") for name in sorted(held ^ expected.gradients.keys())]
    for rank in ranks:
        for name in sorted(rank.gradients.keys() & expected.gradients.keys()):
            ours, theirs = rank.gradients[name], expected.gradients[name]
            gap = np.abs(ours - theirs).max(initial=0) if ours.shape == theirs.shape else np.inf
            found.append((gap / np.abs(theirs).max(initial=1), f"the gradient of {name}"))
    found = [(np.inf if np.isnan(gap) else float(gap), what) for gap, what in found]
    # A wrong loss says more than the wrong gradients that follow from it.
    wrong_losses = [entry for entry in found[: len(expected.losses)] if entry[0] > TOLERANCE]
    return max(wrong_losses or found, key=lambda entry: entry[0])
