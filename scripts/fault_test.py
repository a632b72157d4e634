"""Kills runs with SIGKILL at random points; each must end bit-identical to an undisturbed one.

Needs a checkout and the test dependencies. A failed round's files are kept.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    args = parser.parse_args()
    from tests.trainer.saving.faults import Faults

    folder, started = Path(tempfile.mkdtemp(prefix="heldout-faults-")), time.monotonic()
    faults, failed = Faults(folder), []
    layouts: Counter[str] = Counter()
    phases: Counter[str] = Counter()
    for seed in range(args.seed, args.seed + args.rounds):
        try:
            layout, kills = faults.round(seed)
        except AssertionError:
            traceback.print_exc()
            failed.append(seed)
            continue
        print(f"round {seed}, {layout}: {', '.join(map(str, kills))}", flush=True)
        shutil.rmtree(folder / f"round-{seed}")
        layouts[layout] += 1
        phases.update(kill.phase for kill in kills)

    seconds = time.monotonic() - started
    print(f"{layouts.total()} of {args.rounds} rounds were bit-identical, in {seconds:.0f} s")
    print(f"rounds by layout: {dict(layouts)}\n{phases.total()} kills by phase: {dict(phases)}")
    if failed:
        sys.exit(f"failed: seeds {failed}; their runs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
