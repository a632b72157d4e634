"""Times this checkout and an earlier commit in turn, on `benchmark.py`'s work."""

import argparse
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from benchmark import Bench, write_texts
from timing import HERE, ratios, spread

PACKAGES = "trainer", "data", "checkpointing"


def checkout(commit, folder):
    """Puts the commit's packages in a folder for `PYTHONPATH`, to hide the installed ones."""
    folder.mkdir()
    archive = ["git", "-C", HERE.parent, "archive", "--prefix=heldout/", commit, *PACKAGES]
    subprocess.run(["tar", "-xC", folder], input=subprocess.check_output(archive), check=True)
    return str(folder)


def training(bench, precision):
    return bench.speed(bench.heldout(f"training.precision={precision}")[0])


def validation(bench, sets):
    seconds, records = bench.rounds(sets, 3)
    return sum(record["tokens"] for record in records) / statistics.median(seconds[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--steps", type=int, default=6, help="timed steps in a training run")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options)
        earlier = {"PYTHONPATH": checkout(options.commit, Path(folder, "earlier"))}
        short = write_texts(Path(folder, "short.jsonl"), bench.short[:200])
        parts = {
            "Training in fp32": partial(training, bench, "fp32"),
            "Training in bf16": partial(training, bench, "bf16"),
            "Validation of one set": partial(validation, bench, {"short": short}),
            "Validation of 50 small sets": partial(validation, bench, bench.small_sets(50)),
        }
        print(f"| tokens/s | now | at {options.commit} | ratio |")
        for name, measure in parts.items():
            now, then = [], []
            for _ in range(options.repeats):
                for speeds, bench.environment in ((now, {}), (then, earlier)):
                    speeds.append(measure())
            print(f"| {name} | {spread(now)} | {spread(then)} | {ratios(now, then)} |", flush=True)


if __name__ == "__main__":
    main()
