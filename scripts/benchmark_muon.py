#!/usr/bin/env python3
"""Measure how many of AdamW's steps, and how much of its time, Muon needs for the same loss.

    scripts/benchmark_muon.py TRAIN VALIDATION [--seeds 3] [--steps 400] [--results FILE]
    scripts/benchmark_muon.py TRAIN VALIDATION --time-only

A small Llama trains on the bytes of the text in TRAIN, on one thread. Both optimizers have the same
batches, and a cosine schedule after a warm-up of a tenth of the run. Muon's runs are whole runs
with a shortened schedule. Each optimizer takes the rate that is best on the first seed.
"""

import argparse
import io
import json
import statistics
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

from heldout.data.rows.batch import LocalBatch
from heldout.trainer import Recipe, Trainer
from heldout.trainer.devices.cpu import keep_freed_memory
from heldout.trainer.training.streams import FileStream

MODEL = {
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
}
SEQ_LEN, BATCH = 128, 16
CLOCKS = {"wall-clock": time.perf_counter, "process CPU": time.process_time}
TIMED_RUNS, TIMED_STEPS = 4, 16


class Run(NamedTuple):
    optimizer: str
    lr: float
    steps: int
    seed: int = 0


def train(args: argparse.Namespace, run: Run, *, validates: bool = True) -> float:
    """Returns the final loss on the whole validation file."""
    sets = {"text": args.validation} if validates else {}
    with (
        tempfile.TemporaryDirectory() as run_dir,
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        values = {
            "run_dir": run_dir,
            "seed": run.seed,
            "model": MODEL,
            "data": {"tokenizer": "bytes", "seq_len": SEQ_LEN, "train": args.train},
            "training": {
                "train_iters": run.steps,
                "global_batch_size": BATCH,
                "micro_batch_size": BATCH,
                "compile": False,
            },
            "optimizer": {"name": run.optimizer, "lr": run.lr, "warmup_ratio": 0.1},
            "validation": {"sets": sets, "eval_interval": run.steps, "eval_at_step_zero": False},
            "logging": {"tensorboard": False},
        }
        records = Trainer(Recipe.model_validate(values)).train()
    return float(records["text"]["loss"]) if validates else 0.0


def final_loss(args: argparse.Namespace, run: Run, known: dict[str, float]) -> float:
    if (key := f"{run} on {args.train} and {args.validation}") not in known:
        known[key] = train(args, run)
        if args.results:
            args.results.write_text(json.dumps(known, indent=1))
    return known[key]


def compare_losses(args: argparse.Namespace) -> None:
    known = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    shortened = [round(share * args.steps) for share in args.shares]
    runs = []
    for name, rates, lengths in (
        ("adamw", args.adamw_rates, [args.steps]),
        ("muon", args.muon_rates, shortened),
    ):
        losses = {lr: final_loss(args, Run(name, lr, lengths[0]), known) for lr in rates}
        best = min(losses, key=losses.__getitem__)
        tried = ", ".join(f"{loss:.4f} at {lr:g}" for lr, loss in losses.items())
        edge = " The best is at an end, so move the rates." * (best in (min(rates), max(rates)))
        print(f"{name}, {lengths[0]} steps: {tried}.{edge}", flush=True)
        runs += [Run(name, best, steps) for steps in lengths]
    print("\n| Seed |", *(f"{run.optimizer}, {run.steps} steps at {run.lr:g} |" for run in runs))
    print("| --- " * (1 + len(runs)) + "|")
    for seed in range(args.seeds):
        row = [final_loss(args, run._replace(seed=seed), known) for run in runs]
        print(f"| {seed} |", *(f"{loss:.4f} |" for loss in row), flush=True)


def step_times(args: argparse.Namespace, optimizer: str) -> list[list[float]]:
    """Returns the seconds of each step on each clock, from one batch being taken to the next."""
    readings, take = [], FileStream.next

    def timed(stream: FileStream) -> LocalBatch:
        readings.append([clock() for clock in CLOCKS.values()])
        return take(stream)

    with patch.object(FileStream, "next", timed):
        train(args, Run(optimizer, 1e-3, TIMED_STEPS), validates=False)
    warm = readings[3:]
    return [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(warm)]


def compare_times(args: argparse.Namespace) -> None:
    times: dict[str, list[list[float]]] = {"adamw": [], "muon": []}
    for _ in range(TIMED_RUNS):  # in turn, so that a change of load falls on both
        for name, steps in times.items():
            steps += step_times(args, name)
    for index, clock in enumerate(CLOCKS):
        adamw, muon = (statistics.median(step[index] for step in times[name]) for name in times)
        ratios = (
            f"{share * muon / adamw:.2f} at {share:.0%} of the steps" for share in args.shares
        )
        print(
            f"In {clock} time, a median step takes {1e3 * adamw:.1f} ms with AdamW and "
            f"{1e3 * muon:.1f} ms with Muon. Muon's time over AdamW's: {', '.join(ratios)}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("validation")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=400, help="of AdamW's runs")
    parser.add_argument(
        "--shares",
        type=float,
        nargs="+",
        default=[0.75, 0.5],
        help="Muon's steps over AdamW's; its rate is chosen at the first",
    )
    parser.add_argument("--adamw-rates", type=float, nargs="+", default=[2e-3, 4e-3, 8e-3])
    parser.add_argument("--muon-rates", type=float, nargs="+", default=[8e-3, 16e-3, 32e-3])
    parser.add_argument("--results", type=Path, help="keeps the losses, so no run is made twice")
    parser.add_argument("--time-only", action="store_true", help="only compare the time of a step")
    args = parser.parse_args()

    torch.set_num_threads(1)
    keep_freed_memory()  # as `heldout train` does
    if not args.time_only:
        compare_losses(args)
    compare_times(args)


if __name__ == "__main__":
    main()
