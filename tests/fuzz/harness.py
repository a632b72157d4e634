"""Runs a fuzz target's seeded cases under caps on memory and time.

A case ends in a result, a refusal (a user error with a short message) or a failure (anything else).
Cases run in a forked worker, so one that crashes or hangs costs only that worker.
"""

import importlib
import multiprocessing
import os
import pkgutil
import random
import re
import resource
import shutil
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from heldout.trainer.errors import USER_ERRORS
from tests.fuzz import targets

MEMORY_CAP = 2 * 2**30  # bytes, beyond what the worker holds when it starts
TIME_CAP = 60  # seconds for one case, which leaves room for a first import on a busy machine
LONGEST_REFUSAL = 2000  # characters


class Outcome(NamedTuple):
    target: str
    seed: int
    kind: Literal["result", "refusal", "failure"]
    detail: str = ""

    def __str__(self):
        return f"{self.target}, seed {self.seed}: {self.kind}\n{self.detail}"


def target_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(targets.__path__))


def load_target(name: str):
    return importlib.import_module(f"{targets.__name__}.{name}")


def run_cases(
    target: str,
    case: Callable[[random.Random, Path], None],
    seeds: range,
    folder: Path,
    time_cap: float = TIME_CAP,
) -> Iterator[Outcome]:
    """Yields each seed's outcome. A failing case's files stay in `folder`/TARGET-SEED."""
    context = multiprocessing.get_context("fork")
    while seeds:
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(target, case, seeds, folder, sender))
        worker.start()
        sender.close()
        try:
            while seeds:
                seed, seeds = seeds[0], seeds[1:]
                if not receiver.poll(time_cap):
                    yield Outcome(target, seed, "failure", f"no answer in {time_cap} s")
                    break
                try:
                    yield receiver.recv()
                except EOFError:
                    worker.join()
                    yield Outcome(target, seed, "failure", f"exit status {worker.exitcode}")
                    break
        finally:
            worker.kill()
            worker.join()
            receiver.close()


def _work(target, case, seeds, folder, sender):
    # RLIMIT_DATA leaves out the gigabytes of libraries that importing torch maps.
    held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (held + MEMORY_CAP, held + MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for seed in seeds:
        inputs, cache = folder / f"{target}-{seed}", folder / f"{target}-{seed}-cache"
        inputs.mkdir(parents=True)
        os.environ["HELDOUT_CACHE"] = str(cache)
        kind, detail = _judge(case, random.Random(seed), inputs)
        shutil.rmtree(cache, ignore_errors=True)
        if kind != "failure":
            shutil.rmtree(inputs)
        sender.send(Outcome(target, seed, kind, detail))


def _judge(case, rng, folder):
    try:
        case(rng, folder)
    except USER_ERRORS as error:
        message = str(error)
        if isinstance(error.__context__, MemoryError):
            return "failure", f"refused only once memory ran out: {message[:LONGEST_REFUSAL]}"
        if not 0 < len(message) <= LONGEST_REFUSAL:
            return "failure", f"a refusal of {len(message)} characters: {message[:300]}"
        return "refusal", message
    except BaseException:  # a panic in a Rust library is no Exception
        return "failure", traceback.format_exc()[-4000:]
    return "result", ""
