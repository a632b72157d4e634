"""Disturbs runs at random points; each must end bit-identical to an undisturbed one.

The faults are SIGKILL, SIGHUP, a full disk and damaged files. It needs a checkout, the test
dependencies, and Linux with user namespaces for the small disk. A failed round's files are kept,
and `--seed N --rounds 1` plays that round again.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

os.environ.update(
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    CUDA_VISIBLE_DEVICES="",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
)
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


@dataclass(frozen=True)
class Result:
    seed: int
    run: str
    layout: str
    faults: list[tuple[str, str]]  # the kind and phase of each that landed
    passed: bool
    cpu_seconds: float


def play(folder: Path, seed: int) -> Result:
    from tests.faults.rounds import Round
    from tests.ranks import CONTEXT

    CONTEXT.set_forkserver_preload(["tests.faults.preload"])
    trial, began, failure = Round(folder, seed), cpu_seconds(), ""
    try:
        trial.play()
        shutil.rmtree(trial.files)
    except Exception:
        failure = f"\nFAILED; its files are in {trial.files}\n{traceback.format_exc()}"
    seconds = cpu_seconds() - began
    told = "; ".join(f"{f.kind} in {f.point.phase} ({effect})" for f, effect in trial.landed)
    print(
        f"round {seed}, {trial.run}, {trial.layout}, {seconds:.1f} s: {told}{failure}", flush=True
    )
    faults = [(fault.kind, fault.point.phase) for fault, _ in trial.landed]
    return Result(seed, trial.run, trial.layout, faults, not failure, seconds)


def cpu_seconds() -> float:
    """The time of this process and its fork server, and of the children that they have reaped."""
    import psutil

    family = [psutil.Process(), *psutil.Process().children()]
    return float(sum(sum(process.cpu_times()[:4]) for process in family))


def summarise(results: list[Result], seconds: float) -> None:
    passed = [result for result in results if result.passed]
    faults = [fault for result in passed for fault in result.faults]
    cpu = sum(result.cpu_seconds for result in results)
    print(f"\n{len(passed)} of {len(results)} rounds were bit-identical, in {seconds:.0f} s")
    print(f"({cpu:.0f} s of CPU time). {len(faults)} faults landed in them.")
    counts = {
        "rounds by run": Counter(result.run for result in passed),
        "rounds by layout": Counter(result.layout for result in passed),
        "faults by kind": Counter(kind for kind, _ in faults),
        "faults by phase": Counter(phase for _, phase in faults),
    }
    for run in counts["rounds by run"]:
        met = (kind for result in passed if result.run == run for kind, _ in result.faults)
        counts[f"faults in {run} runs"] = Counter(met)
    for title, count in counts.items():
        print(f"{title}: {', '.join(f'{name} {n}' for name, n in count.most_common())}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--jobs", type=int, default=1, help="how many rounds to play at once")
    args = parser.parse_args()

    folder, started = Path(tempfile.mkdtemp(prefix="heldout-faults-")), time.monotonic()
    os.environ["HELDOUT_CACHE"] = str(folder / "cache")
    seeds = range(args.seed, args.seed + args.rounds)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        results = list(pool.map(partial(play, folder), seeds))
    summarise(results, time.monotonic() - started)
    if failed := [result.seed for result in results if not result.passed]:
        sys.exit(f"failed: seeds {failed}; their files are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
