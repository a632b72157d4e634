"""Reads and writes the Parquet files in `run_dir/documents/`.

Each round has a file with the score of every document that it scored whole. One more file holds an
excerpt of each document's text.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...checkpointing.atomic import naming, replacing
from ..errors import RunError
from ..tracking.latest import latest_scores
from ..tracking.lineage import Lineage, Origin
from ..tracking.scores import scores_folder
from .statistics import DocumentScores

SCORES = pa.schema(
    {
        "set": pa.string(),
        "fingerprint": pa.string(),
        "document": pa.int64(),
        "nats": pa.float64(),
        "targets": pa.int64(),
        "file": pa.string(),
        "line": pa.int64(),
        # A task's question has these in place of `nats` and `targets`. Older files lack them.
        "value": pa.float64(),
        "answer": pa.string(),
        "expected": pa.string(),
        "written": pa.string(),
    }
)
EXCERPTS = pa.schema({"fingerprint": pa.string(), "document": pa.int64(), "text": pa.string()})
_OLDER_COLUMNS = (SCORES.names[:7], SCORES.names[:10])
# Any other file in the folder is the user's.
_ROUND_FILE = re.compile(r"(?:validation|test|baseline(?:-[0-9a-f]+)?)-step-(\d{8,})\.parquet")
_EXCERPTS_FILE = "excerpts.parquet"
LOADER_FINGERPRINT = "loader"  # of every set from a user's loader, whose content is not known


@dataclass(frozen=True)
class ScoredSet:
    """One set's per-document scores in one round, with where each document came from."""

    name: str
    # A hash of the content, the tokenizer and seq_len. Scores are compared only if it is equal.
    fingerprint: str
    scores: DocumentScores
    files: Sequence[str | None]
    lines: Sequence[int | None]
    # For a task's questions or a sample: what the model chose or wrote, and what would be right.
    answers: Sequence[str | None] | None = None
    expected: Sequence[str | None] | None = None
    written: Sequence[str | None] | None = None  # each answer before a filter took a part of it


class StoredScores:
    """Finds a set's scores among stored ones. Of several that fit, the last is taken."""

    def __init__(self, stored: Iterable[ScoredSet]) -> None:
        self._by_name = {(scored.name, scored.fingerprint): scored for scored in stored}
        self._by_content = {scored.fingerprint: scored for scored in self._by_name.values()}
        self._by_content.pop(LOADER_FINGERPRINT, None)

    def find(self, name: str, fingerprint: str) -> ScoredSet | None:
        """A set is known by its content, so it may have been renamed. A loader has only a name."""
        return self._by_name.get((name, fingerprint)) or self._by_content.get(fingerprint)


class DocumentStore:
    """The `documents/` folder of a run, or of its `scores/`."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "documents"

    def add(self, kind: str, step: int, sets: Sequence[ScoredSet]) -> None:
        """Adds `sets` to a round's file, which already exists if a stop cut the round short."""
        merged = self.read(kind, step) | {scored.name: scored for scored in sets}
        table = pa.Table.from_batches(map(_as_batch, merged.values()), SCORES)
        _write(table, self.path(kind, step))

    def read(self, kind: str, step: int) -> dict[str, ScoredSet]:
        path = self.path(kind, step)
        if not path.exists():
            return {}
        table = _read(path, SCORES)
        sets, start = {}, 0
        for run in pc.value_counts(table["set"]).to_pylist():  # a set's rows are adjacent
            rows = table.slice(start, run["counts"])
            start += run["counts"]
            if not _is_one_set(rows):
                raise _unreadable(path, f"the rows of set {run['values']} are not as written")
            sets[run["values"]] = _from_rows(rows)
        return sets

    def baseline(self) -> dict[str, ScoredSet]:
        """Returns the scores that the run's changes are measured from."""
        own = {} if Lineage.read(self.folder.parent).baseline else self.read("validation", 0)
        return own | self.read("baseline", 0)

    def replace_baseline(self, sets: Sequence[ScoredSet]) -> None:
        """Stores the baseline's scores that do not come from the run's own round at step 0."""
        if sets:
            _write(pa.Table.from_batches(map(_as_batch, sets), SCORES), self.path("baseline", 0))
        else:
            self.path("baseline", 0).unlink(missing_ok=True)

    def baseline_path(self) -> Path:
        return self.path("baseline", 0)

    def rounds(self, first_step: int = 0, last_step: float = float("inf")) -> list[Path]:
        """Returns the files of the rounds in a range of steps."""
        # There may be a million, for which `Path.glob` would take several seconds.
        names = os.listdir(self.folder) if self.folder.is_dir() else []  # noqa: PTH208
        found = filter(None, map(_ROUND_FILE.fullmatch, names))
        return [self.folder / m[0] for m in found if first_step <= int(m[1]) <= last_step]

    def files(self, last_step: float = float("inf")) -> list[Path]:
        """Returns the files of the rounds up to `last_step`, and that of the excerpts."""
        return [*self.rounds(0, last_step), *self.folder.glob(_EXCERPTS_FILE)]

    def copy_from(self, other: "DocumentStore", last_step: int) -> None:
        """Copies another run's excerpts, and its rounds up to `last_step`."""
        for path in other.files(last_step):
            with naming(path):
                contents = path.read_bytes()
            with replacing(self.folder / path.name) as file:
                file.write(contents)

    def add_excerpts(self, sets: Iterable[tuple[str, Iterable[str]]]) -> None:
        """Stores each (fingerprint, texts) pair that is not stored yet."""
        path = self.folder / _EXCERPTS_FILE
        tables = [_read(path, EXCERPTS) if path.exists() else EXCERPTS.empty_table()]
        known = set(tables[0]["fingerprint"].unique().to_pylist())
        for fingerprint, lazy_texts in sets:
            if fingerprint not in known:
                known.add(fingerprint)
                texts = list(lazy_texts)
                columns = [[fingerprint] * len(texts), list(range(len(texts))), texts]
                tables.append(pa.table(columns, schema=EXCERPTS))
        if len(tables) > 1:
            _write(pa.concat_tables(tables), path)

    def excerpts(self, wanted: Iterable[tuple[str, int]]) -> dict[tuple[str, int], str]:
        """Returns the stored excerpt of each wanted (fingerprint, document) pair that has one."""
        path, keys = self.folder / _EXCERPTS_FILE, list(wanted)
        if not keys or not path.exists():
            return {}
        asked = pa.table(list(zip(*keys, strict=True)), names=["fingerprint", "document"])
        found = _read(path, EXCERPTS).join(asked, asked.column_names, join_type="left semi")
        return {(row["fingerprint"], row["document"]): row["text"] for row in found.to_pylist()}

    def path(self, kind: str, step: int) -> Path:
        return self.folder / f"{kind}-step-{step:08d}.parquet"


class RunDocuments:
    """Reads the trainer's per-document scores together with those of `heldout score`."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self.trained, self.scored = DocumentStore(run_dir), DocumentStore(scores_folder(run_dir))

    def read(self, kind: str, step: int) -> dict[str, ScoredSet]:
        return self.scored.read(kind, step) | self.trained.read(kind, step)

    def baseline(self) -> dict[str, ScoredSet]:
        """Returns the scores that the run's changes are measured from."""
        lineage, trained = Lineage.read(self._run_dir), self.trained.baseline()
        scored = self.scorers_scores_of(lineage.origin, lineage)
        # The trainer's baseline keeps an earlier stage's sets too. If this run never scored one of
        # those, and the scorer has other contents under its name, the scorer's are the ones meant.
        clashes = {
            n for n in scored if trained.get(n, scored[n]).fingerprint != scored[n].fingerprint
        }
        if clashes:
            for name in clashes - {r["set"] for r in latest_scores(self._run_dir, clashes)}:
                del trained[name]
        return scored | trained

    def scorers_scores_of(self, origin: Origin, lineage: Lineage) -> dict[str, ScoredSet]:
        """Returns what `heldout score` has stored of `origin`. `lineage` is this run's."""
        own = self.scored.read("validation", 0) if origin.is_same_model(lineage.step_zero) else {}
        return self.scored.read(baseline_kind(origin), 0) | own

    def excerpts(self, wanted: Iterable[tuple[str, int]]) -> dict[tuple[str, int], str]:
        keys = list(wanted)
        return self.scored.excerpts(keys) | self.trained.excerpts(keys)


def baseline_kind(origin: Origin) -> str:
    """Names the scorer's file for an origin, since a resume may change the run's."""
    return f"baseline-{origin.key}"


def _write(table: pa.Table, path: Path) -> None:
    with replacing(path) as file:
        pq.write_table(table, file, write_page_checksum=True)


def _read(path: Path, schema: pa.Schema) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table, rows = file.read(), file.metadata.num_rows
        table.validate(full=True)
        # The checksums cover the values, but not the names, types and counts that describe them.
        is_older = schema is SCORES and table.column_names in _OLDER_COLUMNS
        if not (is_older or table.column_names == schema.names) or len(table) != rows:
            raise _unreadable(path, "it has other columns or rows than were written")
        if schema is EXCERPTS and any(column.null_count for column in table.columns):
            raise _unreadable(path, "some values are missing")
        return table.cast(pa.schema(schema.field(name) for name in table.column_names))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise _unreadable(path, str(error).strip()) from error


def _unreadable(path: Path, reason: str) -> RunError:
    return RunError(
        f"{path} cannot be read ({reason}); restore it, or delete it to go on without it"
    )


def _is_one_set(rows: pa.Table) -> bool:
    is_task = rows["nats"].null_count and "written" in rows.column_names
    filled = ("set", "fingerprint", "document", *(("value",) if is_task else ("nats", "targets")))
    if any(rows[name].null_count for name in filled):
        return False
    return len(rows["set"].unique()) == len(rows["fingerprint"].unique()) == 1


def _as_batch(scored: ScoredSet) -> pa.RecordBatch:
    scores, count = scored.scores, len(scored.scores)
    columns: dict[str, Any] = {
        "set": [scored.name] * count,
        "fingerprint": [scored.fingerprint] * count,
        "document": scores.document,
        "file": scored.files,
        "line": scored.lines,
    }
    if scored.answers is None:
        columns |= {"nats": scores.nats, "targets": scores.targets}
    else:
        columns |= {"value": scores.nats, "answer": scored.answers, "expected": scored.expected}
        columns |= {"written": scored.written} if scored.written else {}
    arrays = [columns.get(column.name, pa.nulls(count, column.type)) for column in SCORES]
    return pa.record_batch(arrays, schema=SCORES)


def _from_rows(rows: pa.Table) -> ScoredSet:
    name, fingerprint = rows["set"][0].as_py(), rows["fingerprint"][0].as_py()
    documents = rows["document"].to_numpy()
    places = rows["file"].to_pylist(), rows["line"].to_pylist()
    if not rows["nats"].null_count:
        scores = DocumentScores(documents, rows["nats"].to_numpy(), rows["targets"].to_numpy())
        return ScoredSet(name, fingerprint, scores, *places)
    scores = DocumentScores.of_values(rows["value"].to_numpy(), documents)
    texts = (rows[column].to_pylist() for column in ("answer", "expected", "written"))
    return ScoredSet(name, fingerprint, scores, *places, *texts)
