"""Damages one of a run's files, and reads the run as a resume, status, report, sync and score do.

The standard `json` module is the oracle for the logs, and what was written is for the others. Each
reader is tried even if an earlier one refused, and a refusal must name the damaged file.
"""

import io
import json
import random
import re
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from heldout.trainer.commands.status import status
from heldout.trainer.errors import USER_ERRORS
from heldout.trainer.report.page import write_report
from heldout.trainer.setup.rewinding import rewind
from heldout.trainer.state import LowestLoss, TrainState
from heldout.trainer.tracking.additions import branch_records, with_departed
from heldout.trainer.tracking.config import LoggingConfig
from heldout.trainer.tracking.late import LateRecords
from heldout.trainer.tracking.lineage import Branch, Lineage, Origin
from heldout.trainer.tracking.mirror import MirrorSpec
from heldout.trainer.tracking.record import read_records
from heldout.trainer.tracking.scores import read_scores
from heldout.trainer.tracking.status_file import RunStatus
from heldout.trainer.tracking.summary import summarise
from heldout.trainer.tracking.tensorboard import TensorboardTracker
from heldout.trainer.tracking.thinning import read_thinned
from heldout.trainer.tracking.tracker import OutOfOrder
from heldout.trainer.validation.backlog import Backlog
from heldout.trainer.validation.documents import DocumentStore, ScoredSet
from heldout.trainer.validation.score_folder import ScoreFolder
from heldout.trainer.validation.statistics import DocumentScores
from tests.fuzz.mutations import mutate_bytes, mutate_json

QUICK_CASES = 15
SAVED, LAST = 2, 4  # the checkpoint's step, and the log's last
LOG, SCORES = "metrics.jsonl", "scores/metrics.jsonl"
STATE = f"checkpoints/step-{SAVED:08d}/state.json"
ROUND, EXCERPTS = f"documents/validation-step-{LAST:08d}.parquet", "documents/excerpts.parquet"
FILES = [*[LOG] * 6, *[SCORES] * 2, "lineage.json", "status.json", STATE, ROUND, EXCERPTS]


def case(rng: random.Random, folder: Path) -> None:
    write_run(folder, has_status=rng.random() < 0.7)
    if not (path := folder / rng.choice(FILES)).exists():
        path = folder / STATE
    is_harmless = path.suffix != ".parquet" and rng.random() < 0.08
    path.write_bytes(edited(rng, path.read_bytes()) if is_harmless else damaged(rng, path))

    refusals = []
    for reader in (read_logs, read_state, read_documents, show_status, report, sync, score, resume):
        try:
            reader(folder)
        except USER_ERRORS as error:
            assert not is_harmless, error
            line = r":\d+: " if path.suffix == ".jsonl" else ""
            name = "checkpoint" if path.name == "state.json" else re.escape(str(path))
            by_step = r"metrics\.jsonl: the record of \w+ at step \d+"
            assert re.search(f"{name}{line}|{by_step}", str(error)), error
            refusals.append(error)
    if refusals:
        raise refusals[0]


def edited(rng, text):
    """What an editor may do on saving a file."""
    edits = [b"\xef\xbb\xbf" + text, text.replace(b"\n", b"\r\n"), text + b"\n\n", text.rstrip()]
    return rng.choice(edits)


def damaged(rng, path):
    data, way = path.read_bytes(), rng.random()
    if way < 0.03:
        return rng.choice([b"", bytes(len(data)), data + bytes(2**20), b"[" * 10**6 + b"\n" + data])
    if way < 0.3 or (path.suffix == ".parquet" and way < 0.7):
        return mutate_bytes(rng, data)
    if path.suffix == ".json":
        return json.dumps(mutate_json(rng, json.loads(data))).encode()
    if path.suffix == ".parquet":
        return reshaped(rng, pq.read_table(path))
    lines = data.splitlines(keepends=True)
    # The latest records are the ones that most readers look into.
    at = max(rng.randrange(len(lines)), rng.randrange(len(lines)))
    lines[at] = json.dumps(mutate_json(rng, json.loads(lines[at]))).encode() + b"\n"
    return b"".join(lines)


def reshaped(rng, table):
    """A valid Parquet file that another program has rewritten."""
    at = rng.randrange(table.num_columns)
    name, count = table.column_names[at], len(table)
    tables = [
        table.remove_column(at),
        table.set_column(at, name, pa.nulls(count)),
        table.set_column(at, name, pa.array([[1]] * count)),
        table.take(rng.sample(range(count), count)),
        table.slice(0, 0),
    ]
    pq.write_table(rng.choice(tables), file := io.BytesIO())
    return file.getvalue()


def losses(step):
    return [300.0 + step, 200.0 - 3 * step, 100.0 + 5 * step]


def result(kind, step, name, field="loss"):
    numbers = {field: 2 + step / 8, f"{field}_low": 1.5, f"{field}_high": 3.5, "stderr": 0.1}
    change = {"delta": step / 8, "delta_stderr": 0.01, "delta_low": -0.1, "delta_high": 0.6}
    counts = {f"{which}documents": 3 for which in ("", "whole_", "paired_", "total_")}
    counts["samples"] = 3
    return {"kind": kind, "step": step, "set": name, "consumed_train_samples": 8 * step} | {
        **numbers,
        **change,
        **counts,
        "tokens": 300,
        "max_regression": 0.25,
        "fingerprint": f"f{name[0]}",
        "seconds": 0.5,
    }


def records_of(step):
    sources = {name: {"loss": 2.0, "weight": 0.5} for name in ("web", "code")}
    train = {"kind": "train", "step": step, "grad_norm": 1.0, "lr": 0.1, "skipped": 0, "loss": 2.5}
    train |= {"tokens": 99, "consumed_samples": 8 * step, "tokens_per_second": 900.0}
    train |= {"time_share": {"validation": 0.1}, "expert_load": {"0": [0.5, 0.5]}}
    yield from [train | {"sources": sources}] if step else []
    if step % 2:
        yield {"kind": "blend", "step": step, "weights": {"web": 0.5, "code": 0.5}}
        return
    yield from (result("validation", step, name) for name in "ab")
    task = {"metric": "acc", "higher_is_better": True, "cut_documents": 0}
    yield result("task", step, "quiz/acc", "value") | task
    yield {"kind": "sample", "step": step, "set": "samples/1", "prompt": "Hi", "text": "Ho"}
    yield result("group", step, "all") | {"average": "macro"}
    steering = {"source": "web", "previous_weight": 0.5, "weight": 0.5, "action": "hold"}
    steering |= {"forecast": 0.1, "out_of_reach": True, "reason": "It is steady."}
    yield {"kind": "steering", "step": step, "set": "a"} | steering


def saved_state():
    names = ["a", "b", "quiz/acc", "samples/1"]
    return TrainState(
        step=SAVED,
        consumed_valid_samples_per_set=dict.fromkeys(names, 3),
        set_fingerprints={name: f"f{name[0]}" for name in names},
        evaluated=names,
        round_finished=True,
        best=LowestLoss(name="a", step=SAVED, loss=2.25),
    )


def write_run(folder, has_status):
    lines = (json.dumps(r) + "\n" for step in range(LAST + 1) for r in records_of(step))
    (folder / LOG).write_text("".join(lines))
    (folder / "scores").mkdir()
    ScoreFolder(folder).append([result("validation", step, "late") for step in (0, LAST, SAVED)])
    documents = DocumentStore(folder)
    for step in (0, LAST):
        scores = DocumentScores(np.arange(3), np.array(losses(step)), np.full(3, 100))
        places = ["a.jsonl"] * 3, [1, 2, 3]
        documents.add("validation", step, [ScoredSet(n, f"f{n}", scores, *places) for n in "ab"])
    documents.add_excerpts((f"f{name}", ["one", "two", "three"]) for name in "ab")
    branches = [Branch(step=1, parent=folder / "parent")]
    Lineage(start=Origin(model={"hidden_size": 8}), branches=branches).write(folder)
    (folder / STATE).parent.mkdir(parents=True)
    (folder / STATE).write_text(saved_state().model_dump_json(indent=2))
    if has_status:
        known = {"scored_at": {"a": LAST, "b": LAST}, "budgets": {"a": 0.25}, "deferred": ["late"]}
        RunStatus(state="alive", step=LAST, train_iters=9, heartbeat=1e9, **known).write(folder)


def parsed(path):
    """Each line that is a JSON object, as text so that NaN equals itself."""
    found = []
    for line in path.read_bytes().split(b"\n") if path.exists() else ():
        try:
            found.append(json.loads(line.decode("utf-8-sig")))
        except (ValueError, RecursionError):
            continue
    return [json.dumps(value) for value in found if isinstance(value, dict)]


def read_logs(folder):
    for path in (folder / LOG, folder / SCORES):
        for read in (read_records, read_thinned):
            records, lines = list(map(json.dumps, read(path.parent))), parsed(path)
            is_torn = not path.read_bytes().endswith(b"\n")
            assert records == lines or (is_torn and records == lines[:-1])


def read_state(folder):
    try:
        values = json.loads((folder / STATE).read_bytes())
    except (ValueError, RecursionError):  # which opening the checkpoint refuses
        return
    assert TrainState.from_json(values).step == float(values.get("step", 0))


def read_documents(folder):
    documents = DocumentStore(folder)
    for name, scored in documents.read("validation", LAST).items():
        assert (name, scored.fingerprint) in (("a", "fa"), ("b", "fb"))
        found = zip(scored.scores.document, scored.scores.nats, scored.scores.targets, strict=True)
        assert sorted(found) == [(at, nats, 100) for at, nats in enumerate(losses(LAST))]
    assert documents.excerpts([("fb", 1)]) in ({("fb", 1): "two"}, {})


def show_status(folder):
    logged = list(map(json.loads, parsed(folder / LOG) + parsed(folder / SCORES)))
    known = {json.dumps([r.get(key) for key in ("set", "step", "loss")]) for r in logged}
    for entry in summarise(folder)["sets"]:
        shown = json.dumps([entry["set"], entry["step"], entry["loss"]])
        assert entry["step"] is None or shown in known
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
        status(folder, as_json=False)


def report(folder):
    write_report([folder]).unlink()


def sync(folder):
    tracker = TensorboardTracker(MirrorSpec("tensorboard", LoggingConfig(), "sync", folder))
    try:
        (late := LateRecords(folder)).look()
        batches = [branch_records(folder), late.among(read_records(folder)), late.rest()]
        for records in with_departed(batches, set()):
            tracker.send(records)
    except OutOfOrder:
        raise AssertionError("a sync would start again for ever") from None
    finally:
        tracker.close(failed=False)


def score(folder):
    backlog = Backlog(read_records(folder), read_scores(folder))
    sets = [
        SimpleNamespace(name=n, kind="validation", fingerprint=f"f{n[0]}", samples_per_round=3)
        for n in ("a", "late")
    ]
    assert all(backlog.lacks(1000, entry) for entry in sets)
    assert isinstance(backlog.clashes(sets[0]), bool) and set(backlog.replaced(sets)) <= {"late"}
    assert all(record.get("delta") is None for record in backlog.unpaired(sets))
    assert len(backlog.group_records("both", sets, "micro")) <= 3


def resume(folder):
    before = {name: parsed(folder / name) for name in (LOG, SCORES)}
    weights = SimpleNamespace(path=(folder / STATE).parent)
    start = SimpleNamespace(state=saved_state(), weights=weights, resume=True, branches=False)
    rewind(folder, start, b"seed: 0\n")
    ScoreFolder(folder).make_way_for({"a": "fa"})
    for name, lines in before.items():
        kept = parsed(folder / name)
        aside = [line for path in folder.glob(f"set-aside/*/{name}") for line in parsed(path)]
        assert sorted(kept + aside) == sorted(lines), "a record was lost"
    assert all(record["step"] <= SAVED for record in read_records(folder))
