"""Run folders whose every document changes by a known amount."""

import json
import math

import numpy as np

from heldout.trainer.validation.documents import DocumentStore, ScoredSet
from heldout.trainer.validation.statistics import DocumentScores, differences, estimate

TARGETS = 100


def drifting(change, *, documents=30, seed=0, steps=(0, 25, 50, 75, 100)):
    """Step -> each document's loss, which moves by `change` on average."""
    random = np.random.default_rng(seed)
    start = random.normal(3, 0.4, documents)
    noise = random.normal(0, 0.06, documents)
    moves = change + noise - noise.mean()
    return {step: start + moves * math.sqrt(step / (steps[-1] or 1)) for step in steps}


def shifted(changes):
    """Three documents with a mean loss of 3, all moved by the change at each step."""
    return {step: [2 + change, 3 + change, 4 + change] for step, change in changes.items()}


def write_run(run_dir, sets, *, train_steps=100, tokenizer="bytes", content="", text=None):
    """`sets` maps each name to its documents' losses at each step."""
    run_dir.mkdir(parents=True)
    store = DocumentStore(run_dir)
    records = [train_record(step) for step in range(1, train_steps + 1)]
    fingerprints = {name: f"{name}/{content}/{tokenizer}" for name in sets}
    for step in sorted({step for losses in sets.values() for step in losses}):
        scored = []
        for name, losses in sets.items():
            if step in losses:
                count = len(losses[step])
                sources = [f"{name}.jsonl"] * count, range(1, count + 1)
                scored.append(ScoredSet(name, fingerprints[name], _scores(losses[step]), *sources))
                labels = {"set": name, "fingerprint": fingerprints[name], "tokenizer": tokenizer}
                records.append(_validation_record(step, losses) | labels)
        store.add("validation", step, scored)
    store.add_excerpts(
        (fingerprints[name], [text or f"Text {i} of {name}." for i in range(len(losses[0]))])
        for name, losses in sets.items()
        if 0 in losses
    )
    append(run_dir, sorted(records, key=lambda record: record["step"]))
    return run_dir


def append(run_dir, records):
    with (run_dir / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def amend(run_dir, fields):
    """Adds `fields(record)`, if there are any, to each record."""
    path = run_dir / "metrics.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()]
    path.unlink()
    append(run_dir, [record | (fields(record) or {}) for record in records])
    return run_dir


def blended(step, **shares):
    return train_record(step) | {"sources": {name: {"weight": w} for name, w in shares.items()}}


def train_record(step):
    return {
        "kind": "train",
        "step": step,
        "loss": 2 + 1 / math.sqrt(step),
        "grad_norm": 1.0,
        "lr": 1e-3,
        "consumed_samples": 16 * step,
        "tokens_per_second": 5000.0,
    }


def _scores(losses):
    count = len(losses)
    return DocumentScores(np.arange(count), np.array(losses) * TARGETS, np.full(count, TARGETS))


def _validation_record(step, losses):
    scores, count = _scores(losses[step]), len(losses[step])
    record = {"kind": "validation", "step": step, "documents": count, "total_documents": count}
    record |= {"tokens": count * TARGETS, "samples": 4, "total_samples": 4, "seconds": 0.5}
    estimates = {"loss": estimate(scores)}
    if 0 in losses:
        estimates["delta"] = estimate(differences(scores, _scores(losses[0])))
    for field, value in estimates.items():
        low, high = value.interval() or (None, None)
        record |= {field: value.mean, f"{field}_low": low, f"{field}_high": high}
    return record | {"perplexity": math.exp(record["loss"]), "bits_per_byte": None}
