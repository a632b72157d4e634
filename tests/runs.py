"""Tiny runs for tests: their files, their recipe, and reading back what they left."""

import copy
import json
import random
from pathlib import Path

import torch

from heldout.checkpointing.checkpoint import open_checkpoint
from heldout.trainer import Recipe, Trainer
from tests.ranks import run_ranks

BOS, EOS = 256, 257  # of the `bytes` tokenizer
TIMINGS = {"seconds", "tokens_per_second", "mfu", "time_share", "peak_memory_gb"}
SIZES = {
    "vocab_size": 259,  # odd, and larger than the tokenizer's
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # so that context matters to the loss
}


def texts(count, seed=0, longest=40):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcde é", k=rng.randint(1, longest))) for _ in range(count)]


def write_texts(path, documents):
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return str(path)


def tiny(folder, counts=(7, 3), **changes):
    """A recipe's values, with sets a, b, ... of `counts` documents, and `changes` merged in."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    sets = {
        name: write_texts(folder / f"{name}.jsonl", texts(count, seed=name))
        for name, count in zip("abcdefgh", counts, strict=False)
    }
    values = {
        "run_dir": str(folder / "run"),
        "model": SIZES,
        "data": {
            "tokenizer": "bytes",
            "seq_len": 16,
            "train": write_texts(folder / "train.jsonl", texts(40)),
        },
        "training": {"train_iters": 4, "global_batch_size": 8},
        "optimizer": {"lr": 1e-2},
        "validation": {"sets": sets, "eval_interval": 2, "eval_at_step_zero": True},
        "logging": {"tensorboard": False},
    }
    return changed(values, **changes)


def changed(values, **changes):
    """Each section given is merged key by key; a key set to `...` is removed."""
    values = copy.deepcopy(values)
    for section, change in changes.items():
        if isinstance(change, dict):
            merged = {**values.get(section, {}), **change}
            change = {key: value for key, value in merged.items() if value is not ...}
        values[section] = str(change) if isinstance(change, Path) else change
    return {section: value for section, value in values.items() if value is not ...}


def save(values, path):
    Path(path).write_text(json.dumps(values))  # JSON is YAML
    return str(path)


def _call(method, values):
    return getattr(Trainer(Recipe.model_validate(values)), method)()


def _on(ranks, method, values):
    return _call(method, values) if ranks == 1 else run_ranks(ranks, _call, method, values)[0]


def train(values, ranks=1):
    return _on(ranks, "train", values)


def evaluate(values, ranks=1):
    return _on(ranks, "evaluate", values)


def records(values, kind=None, name=None):
    lines = Path(values["run_dir"], "metrics.jsonl").read_text().splitlines()
    found = map(json.loads, lines)
    return [r for r in found if kind in (None, r["kind"]) and name in (None, r.get("set"))]


def curves(values):
    """All records without their timings: equal for two runs that are the same run."""
    return [{k: v for k, v in r.items() if k not in TIMINGS} for r in records(values)]


def state(values):
    return open_checkpoint(Path(values["run_dir"])).state


def tensors(values, prefix="model.", step=None):
    """The whole tensors of the newest checkpoint, or of `step`'s."""
    run_dir = Path(values["run_dir"])
    path = run_dir if step is None else run_dir / "checkpoints" / f"step-{step:08d}"
    checkpoint = open_checkpoint(path)
    shapes = checkpoint.shapes().items()
    found = {k: torch.empty(shape, dtype=t) for k, (shape, t) in shapes if k.startswith(prefix)}
    checkpoint.load(found, None)
    return found


def assert_same_run(actual, expected, tolerance=0.0):
    """The same records and final weights: bit for bit, or to within `tolerance`."""
    ours, theirs = curves(actual), curves(expected)
    if tolerance == 0:
        assert ours == theirs
    for record in (*ours, *theirs):
        record.pop("micro_batch_size", None)
    assert len(ours) == len(theirs)
    for our, their in zip(ours, theirs, strict=True):
        _assert_close(our, their, tolerance, (their["kind"], their["step"], their.get("set")))
    # Adam divides by a gradient's size, which magnifies the rounding of the smallest ones.
    torch.testing.assert_close(tensors(actual), tensors(expected), rtol=0, atol=100 * tolerance)


def _assert_close(ours, theirs, tolerance, where):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            _assert_close(ours[key], theirs[key], tolerance, (*where, key))
    elif isinstance(theirs, float):
        assert abs(ours - theirs) <= tolerance * max(1, abs(theirs)), (where, ours, theirs)
    else:
        assert ours == theirs, where
