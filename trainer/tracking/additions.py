"""Adds what a dashboard should show but `metrics.jsonl` does not hold.

A branch has no record of its own, and a source that has left the blend is simply not listed, so its
line would stop at its last share and never fall to zero.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from .lineage import Lineage
from .record import Record, source_shares


def branch_records(run_dir: Path) -> list[Record]:
    steps = sorted({branch.step for branch in Lineage.read(run_dir).branches})
    return [{"kind": "branch", "step": step} for step in steps]


def with_departed(batches: Iterable[list[Record]], seen: set[str]) -> Iterator[list[Record]]:
    """Yields `batches` with a share of 0 for departed sources. Adds each source to `seen`."""
    for batch in batches:
        for record in batch:
            if shares := source_shares(record):
                seen.update(shares)
                for name in sorted(seen - shares.keys()):
                    if record["kind"] == "blend":
                        record["weights"][name] = 0.0
                    else:
                        record["sources"].setdefault(name, {})["weight"] = 0.0
        yield batch
