"""Where records go: the console, the caller's results and, in a run, `run_dir`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from ...checkpointing.atomic import replacing
from ..recipe.recipe import Recipe
from ..report.page import write_report
from ..state import TrainState
from ..validation.documents import DocumentStore
from ..validation.sets import FileSet
from .console import Console
from .log import RunLog
from .record import Record, read_records

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._run_log: RunLog | None = None
        self.results: list[Record] = []  # each set's and group's latest

    def open(
        self,
        run_dir: Path,
        recipe: Recipe,
        resumed: TrainState | None,
        sets: Sequence[FileSet],
        stack: ExitStack,
    ) -> None:
        """On rank 0. Takes back whatever a crashed attempt wrote after the `resumed` state."""
        with replacing(run_dir / "recipe.yaml") as file:
            file.write(recipe.to_yaml().encode())
        if not resumed and any(record["kind"] == "train" for record in read_records(run_dir)):
            log.warning("%s has records but no checkpoint, so the run starts again", run_dir)
        keep = _past_of(resumed) if resumed else lambda record: False
        self._run_log = run_log = RunLog(
            run_dir, recipe.logging, params=recipe.resolved(), keep=keep
        )
        stack.push(lambda kind, error, trace: run_log.close(failed=error is not None))
        documents = DocumentStore(run_dir)
        documents.discard_after(resumed.step if resumed else -1)
        documents.add_excerpts(
            (s.fingerprint, map(s.rows.corpus.excerpt, range(len(s.rows.corpus)))) for s in sets
        )

    def write(self, records: Sequence[Record]) -> None:
        if records and self._run_log:
            self._run_log.write(records)
        self._show(records)

    def recall(self, records: Sequence[Record], state: TrainState) -> None:
        """Shows the results that this step already has, as it will not score them again."""
        scored = [record for record in records if record["step"] == state.step and "set" in record]
        now = state.set_fingerprints
        stale = [
            r for r in scored if r["kind"] == "validation" and r["fingerprint"] != now.get(r["set"])
        ]
        if changed := [record["set"] for record in stale if record["set"] in now]:
            log.warning(
                "step %d was scored on other contents of %s; `heldout eval` scores the new ones",
                *(state.step, ", ".join(changed)),
            )
        self._show([r for r in scored if r["kind"] != "test" and r not in stale])
        self._show([r for r in scored if r["kind"] == "test"])

    def _show(self, records: Sequence[Record]) -> None:
        if records and records[0]["kind"] == "train":
            self._console.train(records[0])
        elif records:
            self._console.round(records)
            self.results = list(
                {(r["kind"], r["set"]): r for r in [*self.results, *records]}.values()
            )

    def make_durable(self) -> None:
        if self._run_log:
            self._run_log.make_durable()

    def report(self, run_dir: Path) -> None:
        log.info("Report: %s", write_report([run_dir]))


def _past_of(state: TrainState) -> Callable[[Record], bool]:
    """Says of each record in turn whether it stays. A group goes if a set before it has gone."""
    undone = False

    def stays(record: Record) -> bool:
        nonlocal undone
        kept = state.covers(record) and not (undone and record["kind"] == "group")
        undone |= not kept
        return kept

    return stays
