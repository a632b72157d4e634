"""Fuzzes the parsers under caps on memory and time. Each input must give a result or a refusal.

Needs a checkout and the test dependencies. A failing case's files are kept, and
`scripts/fuzz.py TARGET --seed SEED --cases 1` runs it again.
"""

import argparse
import logging
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
os.environ.update(HF_HUB_OFFLINE="1")  # a damaged path can look like a name on the Hub
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


def main() -> None:
    from tests.fuzz.harness import load_target, run_cases, target_names

    names = target_names()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"by default all: {', '.join(names)}")
    parser.add_argument("--cases", type=int, default=2000, help="for each target")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    args = parser.parse_args()
    if unknown := set(args.targets) - set(names):
        parser.error(f"no target {', '.join(sorted(unknown))}; choose from {', '.join(names)}")

    logging.getLogger().addHandler(logging.NullHandler())  # or each warning would be printed
    folder, failures = Path(tempfile.mkdtemp(prefix="heldout-fuzz-")), 0
    for name in args.targets or names:
        counts: Counter[str] = Counter()
        seeds, started = range(args.seed, args.seed + args.cases), time.monotonic()
        for outcome in run_cases(name, load_target(name).case, seeds, folder):
            counts[outcome.kind] += 1
            if outcome.kind == "failure":
                print(outcome, flush=True)
        failures += counts["failure"]
        print(
            f"{name}: {counts['result']} results, {counts['refusal']} refusals, "
            f"{counts['failure']} failures in {time.monotonic() - started:.0f} s",
            flush=True,
        )
    if failures:
        sys.exit(f"The failing inputs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
