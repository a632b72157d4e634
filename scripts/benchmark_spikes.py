#!/usr/bin/env python3
"""Measure what one bad batch costs a run, with and without `training.skip_spikes`.

    scripts/benchmark_spikes.py [--seeds 3] [--steps 300] [--bad-step 200] [--grad-clip 1 0]

A small model trains on the demo's blend of Python and prose. The bad batch is all zero bytes, as
from a file that was allocated and never written. Each line gives final losses on held-out Python.
"""

import argparse
import io
import itertools
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from heldout.data.rows.batch import LocalBatch
from heldout.trainer import Recipe, Trainer
from heldout.trainer.commands.demo import write_demo
from heldout.trainer.training.streams import FileStream

SETTINGS = [
    "model.hidden_size=64",
    "model.intermediate_size=128",
    "model.num_attention_heads=2",
    "data.seq_len=64",
    "training.micro_batch_size=16",
    "validation.eval_at_step_zero=false",
    "logging.tensorboard=false",
]


def run(recipe: Path, settings: list[str], *, skip: bool, bad_step: int = 0) -> tuple[float, int]:
    """Returns the final loss on held-out Python, and the number of skipped updates."""
    steps, take = itertools.count(1), FileStream.next

    def planted(stream: FileStream) -> LocalBatch:
        local_batch = take(stream)
        if next(steps) == bad_step:
            local_batch.batch.inputs.zero_()
            local_batch.batch.targets.zero_()
        return local_batch

    with (
        tempfile.TemporaryDirectory() as run_dir,
        patch.object(FileStream, "next", planted),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        own = [f"run_dir={run_dir}", f"training.skip_spikes={str(skip).lower()}"]
        trainer = Trainer(Recipe.load(recipe, [*SETTINGS, *settings, *own]))
        return trainer.train()["python"]["loss"], trainer.state.spikes.skipped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--bad-step", type=int, default=200)
    parser.add_argument("--grad-clip", type=float, nargs="+", default=[1, 0])
    args = parser.parse_args()

    print("| `grad_clip` | Seed | Clean | Bad batch | Bad batch, skipping | Skips | False skips |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        recipe = write_demo(Path(folder))
        for clip, seed in itertools.product(args.grad_clip, range(args.seeds)):
            settings = [
                f"seed={seed}",
                f"optimizer.grad_clip={clip}",
                f"training.train_iters={args.steps}",
                f"validation.eval_interval={args.steps}",
            ]
            clean, false_skips = run(recipe, settings, skip=True)
            if false_skips:  # otherwise the option has changed nothing
                clean, _ = run(recipe, settings, skip=False)
            harmed, _ = run(recipe, settings, skip=False, bad_step=args.bad_step)
            spared, skips = run(recipe, settings, skip=True, bad_step=args.bad_step)
            losses = f"{clean:.4f} | {harmed:.4f} | {spared:.4f}"
            print(f"| {clip:g} | {seed} | {losses} | {skips} | {false_skips} |", flush=True)


if __name__ == "__main__":
    main()
