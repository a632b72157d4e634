"""Times resuming a run that has a million records, against starting a new one.

Each time is the wall clock of one whole `heldout train` process that makes two updates of a tiny
model on the CPU: from Python's start, through a round of validation, a checkpoint and the report,
until its TensorBoard mirror has closed. The token cache and the system's file cache are warm.

The long run is a real one of a few steps, made to look as if it had gone on: its records are
repeated under later steps, its round's file of document scores is linked under each round's name,
and its checkpoint is renumbered. Before each resume, it gets the records of a crashed attempt.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from heldout.checkpointing.manifest import MANIFEST, Manifest, read_digest, write_manifest

ROUND_EVERY, UPDATES, CRASHED_STEPS = 10, 2, 500
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}


def write_recipe(folder: Path, sets: int) -> Path:
    def texts(name: str) -> str:
        rng, path = random.Random(name), folder / f"{name}.jsonl"
        documents = ("".join(rng.choices("abcde ", k=40)) for _ in range(20))
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
        return str(path)

    recipe = {
        "model": {**SIZES, "num_attention_heads": 2},
        "data": {"tokenizer": "bytes", "seq_len": 32, "train": texts("train")},
        "training": {"global_batch_size": 4, "log_interval": 1},
        "optimizer": {"lr": 1e-3, "schedule": "constant"},
        "validation": {
            "sets": {f"set{number}": texts(f"set{number}") for number in range(sets)},
            "eval_interval": ROUND_EVERY,
            "eval_at_step_zero": True,
        },
    }
    (path := folder / "recipe.yaml").write_text(json.dumps(recipe))
    return path


def train(recipe: Path, run_dir: Path, steps: int) -> float:
    command = [sys.executable, "-m", "heldout.trainer", "train", str(recipe)]
    command += [f"run_dir={run_dir}", f"training.train_iters={steps}"]
    settings = {"CUDA_VISIBLE_DEVICES": "", "HELDOUT_CACHE": str(recipe.parent / "cache")}
    started = time.perf_counter()
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def add_steps(run_dir: Path, models: list[str], steps: range) -> None:
    """Appends `models`, the lines of step ROUND_EVERY, under each of `steps`."""
    halves = [line.split(f'"step": {ROUND_EVERY},') for line in models]
    with (run_dir / "metrics.jsonl").open("a") as log:
        for step in steps:
            for start, end in halves if step % ROUND_EVERY == 0 else halves[:1]:
                log.write(f'{start}"step": {step},{end}')
    documents = run_dir / "documents"
    source = documents / f"validation-step-{ROUND_EVERY:08d}.parquet"
    for number, step in enumerate(step for step in steps if step % ROUND_EVERY == 0):
        path = documents / f"validation-step-{step:08d}.parquet"
        if number % 10_000 == 0:  # a file can have only so many links
            source = Path(shutil.copyfile(source, path))
        else:
            path.hardlink_to(source)


def renumber_checkpoint(run_dir: Path, step: int) -> None:
    root = run_dir / "checkpoints"
    folder = (root / f"step-{ROUND_EVERY:08d}").rename(root / f"step-{step:08d}")
    state = json.loads((folder / "state.json").read_text())
    (folder / "state.json").write_text(json.dumps(state | {"step": step}))
    (folder / MANIFEST).unlink()
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    digests = {path.relative_to(folder).as_posix(): read_digest(path) for path in files}
    write_manifest(folder, Manifest(step, digests))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--sets", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recipe, long = write_recipe(folder, args.sets), folder / "long"
        train(recipe, long, ROUND_EVERY)
        lines = (long / "metrics.jsonl").read_text().splitlines(keepends=True)
        models = [line for line in lines if json.loads(line)["step"] == ROUND_EVERY]
        step = args.records // (ROUND_EVERY + args.sets) * ROUND_EVERY
        add_steps(long, models, range(ROUND_EVERY + 1, step + 1))
        renumber_checkpoint(long, step)
        with (long / "metrics.jsonl").open("rb") as log:
            count, size = sum(1 for _ in log), log.tell()
            os.fsync(log.fileno())  # as each checkpoint of a real run does
        print(f"{count:,} records ({size / 1e6:,.0f} MB) over {step:,} steps and {args.sets} sets")

        new, resumed = [], []
        for repeat in range(args.repeats):
            new.append(train(recipe, folder / f"new-{repeat}", UPDATES))
            add_steps(long, models, range(step + 1, step + CRASHED_STEPS))
            step += UPDATES
            resumed.append(train(recipe, long, step))
            print(f"a new run {new[-1]:.1f} s, a resume {resumed[-1]:.1f} s", flush=True)
        extra = statistics.median(resumed) - statistics.median(new)
        print(f"The median resume takes {extra:.1f} s more than the median new run")


if __name__ == "__main__":
    main()
