"""Runs a tiny model of every causal family that transformers has, and writes the manual's table.

One process is compared with transformers alone, and then each axis, on two CPU ranks, with one
process. "Exact" means that the set's loss, each document's loss and every gradient agree to 1e-5.
A refusal is a fine outcome. Anything else is a fault, and makes the exit status 1.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from pathlib import Path
from queue import SimpleQueue

from family_measures import TOLERANCE, Measures, largest_difference, reference, through_heldout
from family_ranks import CONTEXT, Failure, Ranks
from family_table import Outcome, Result, load_results, save_results, summary, write_table
from tiny_models import FAMILIES, with_router_loss, write_tiny_model
from tiny_sizes import NOT_TESTED

SCRIPTS = Path(__file__).resolve().parent
AXES = {"DP": {}, "TP": {"tp": 2}, "PP": {"pp": 2}, "CP": {"cp": 2}, "EP": {"ep": 2}}


class Checker:
    """Checks one family after another with the same three processes. Close it afterwards."""

    def __init__(self, deadline: float = 60) -> None:
        self._one, self._two = Ranks(1, deadline), Ranks(2, deadline)

    def close(self) -> None:
        self._one.close()
        self._two.close()

    def check(self, family: str, folder: Path, axes: Sequence[str] = tuple(AXES)) -> Result:
        if family in NOT_TESTED:
            return Result(family, Outcome("not tested", NOT_TESTED[family]))
        model = folder / family
        try:
            self._one.call(write_tiny_model, family, model)
            (expected,) = self._one.call(reference, model)
        except Failure as failure:
            reason = f"fails in transformers alone, with {failure.detail}"
            return Result(family, Outcome("not tested", reason, failure.trace))
        outcome, alone = _compared(self._one, model, {}, expected)
        if alone is None:
            return Result(family, outcome)
        if not expected.is_causal:
            outcome = Outcome("WRONG", "it sees later tokens, yet is not refused")
            return Result(family, outcome, notes=alone.notes)
        result = Result(family, outcome, packed=alone.packed, notes=alone.notes)
        # transformers defines the balancing loss otherwise, so only the layouts are compared on it.
        if balanced := with_router_loss(model, folder / f"{family}-balanced"):
            outcome, alone = _compared(self._one, model := balanced, {}, None)
            if alone is None:
                return Result(family, outcome)
        result.axes = {axis: _compared(self._two, model, AXES[axis], alone)[0] for axis in axes}
        return result


def _compared(
    ranks: Ranks, model: Path, parallelism: dict[str, int], expected: Measures | None
) -> tuple[Outcome, Measures | None]:
    try:
        found = ranks.call(through_heldout, model, parallelism)
    except Failure as failure:
        detail = failure.detail.replace(str(model), "the model")
        return Outcome(failure.verdict, detail, failure.trace), None
    gap, where = largest_difference(found, expected or found[0])
    return Outcome("exact" if gap <= TOLERANCE else "WRONG", f"{gap:.1e} in {where}"), found[0]


def check_family(family: str, folder: Path, axes: Sequence[str] = tuple(AXES)) -> Result:
    """Checks one family, with its files in `folder`. For several, a `Checker` is quicker."""
    with closing(Checker()) as checker:
        return checker.check(family, folder, axes)


def check_families(
    families: Sequence[str], axes: Sequence[str], jobs: int, deadline: float
) -> Iterator[Result]:
    idle: SimpleQueue[Checker] = SimpleQueue()

    def check(family: str) -> Result:
        checker = idle.get()
        try:
            with tempfile.TemporaryDirectory() as folder:
                return checker.check(family, Path(folder), axes)
        finally:
            idle.put(checker)

    with ExitStack() as stack:
        for _ in range(jobs):
            idle.put(stack.enter_context(closing(Checker(deadline))))
        pool = ThreadPoolExecutor(jobs)
        stack.callback(pool.shutdown, cancel_futures=True)
        for done in as_completed([pool.submit(check, family) for family in families]):
            yield done.result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="by default, all of them")
    parser.add_argument("--jobs", type=int, default=2, help="families to check at once")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="put the table in this page")
    parser.add_argument(
        "--results",
        type=Path,
        default=SCRIPTS.parent / "build/families.json",
        help="keeps results, reasons and tracebacks, so that a few families can be run again",
    )
    parser.add_argument("--deadline", type=float, default=60, help="seconds before a layout hung")
    options = parser.parse_args()
    if unknown := sorted(set(options.families) - set(FAMILIES)):
        parser.error(f"transformers has no causal family named {', '.join(unknown)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")

    # The ranks are forked from a new interpreter, which finds these scripts by its environment.
    paths = os.pathsep.join(filter(None, [str(SCRIPTS), os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=paths, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    os.environ.update(
        HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
    )
    CONTEXT.set_forkserver_preload(["families", "transformers.models.llama.modeling_llama"])

    results, families = load_results(options.results), options.families or FAMILIES
    for result in check_families(families, tuple(AXES), options.jobs, options.deadline):
        print(result.describe(), flush=True)
        results[result.family] = result
        save_results(options.results, results)
    print(summary([results[family] for family in families]))
    if options.write:
        write_table(options.write, list(results.values()))
    return int(any(results[family].faults for family in families))


if __name__ == "__main__":
    sys.exit(main())
