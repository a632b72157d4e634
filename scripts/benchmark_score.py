"""How long `heldout score` takes for ten checkpoints, against scoring and loading them alone.

Trains a model for nine one-row steps, keeping each, and then adds the given set to the run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from heldout.checkpointing.checkpoint import open_checkpoint
from heldout.checkpointing.folders import committed

HELDOUT = [sys.executable, "-m", "heldout.trainer"]


def train(model: str, text: Path, folder: Path) -> Path:
    recipe = {
        "run_dir": str(folder / "run"),
        "model": {"from_pretrained": model},
        "data": {"train": str(text), "seq_len": 512},
        "training": {"train_iters": 9, "global_batch_size": 1, "precision": "fp32"},
        "checkpoint": {"keep_every": 1},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    subprocess.run([*HELDOUT, "train", folder / "recipe.yaml"], check=True, stdout=sys.stderr)
    return folder / "run"


def loading_seconds(run_dir: Path) -> float:
    """Returns the time to verify each checkpoint and to read its weights."""
    paths = committed(run_dir / "checkpoints")
    shapes = open_checkpoint(paths[0]).shapes().items()
    weights = {k: torch.zeros(shape, dtype=t) for k, (shape, t) in shapes if k.startswith("model.")}
    started = time.perf_counter()
    for path in paths:
        open_checkpoint(path).load(weights, None)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", type=Path, help="a file of documents")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run_dir = train(arguments.model, arguments.set, Path(folder))
        command = [*HELDOUT, "score", run_dir, f"validation.sets.added={arguments.set}", "--json"]
        started = time.perf_counter()
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        whole = time.perf_counter() - started
        records = [json.loads(line) for line in printed.splitlines()]
        scoring, loading = sum(record["seconds"] for record in records), loading_seconds(run_dir)
    print(f"{len(records)} checkpoints of {records[0]['tokens']:,} tokens each")
    print(f"the command {whole:.1f} s, scoring {scoring:.1f} s, loading {loading:.1f} s")
    print(f"{whole / (scoring + loading):.2f}× the scoring and loading")


if __name__ == "__main__":
    main()
