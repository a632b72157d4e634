"""Run folders with tasks whose every question has a known value."""

import numpy as np

from heldout.trainer.validation.documents import DocumentStore, ScoredSet
from heldout.trainer.validation.statistics import DocumentScores, differences, estimate
from tests.trainer.report.synthetic import append


def flipping(lost, gained, questions=100):
    """Half are right at step 0. By step 10, the first `lost` and the last `gained` have flipped."""
    before = (np.arange(questions) < questions // 2).astype(float)
    after = before.copy()
    after[:lost], after[questions - gained :] = 0, 1
    return {0: before, 10: after}


def scored_task(name, values):
    """Its name serves as its fingerprint. The answer `yes` is the right one."""
    task, count = name.rpartition("/")[0], len(values)
    answers = ["yes" if value == 1 else "no" for value in values]
    places = [f"{task}.jsonl"] * count, range(1, count + 1)
    written = ["I think no" if answer == "no" else None for answer in answers]
    scores = DocumentScores.of_values(values)
    return ScoredSet(name, name, scores, *places, answers, ["yes"] * count, written)


def add_tasks(run_dir, tasks, question="Question {}?", **fields):
    """`tasks` maps each `TASK/METRIC` to its questions' values at each step."""
    store, records = DocumentStore(run_dir), []
    for step in sorted({step for values in tasks.values() for step in values}):
        due = {name: values for name, values in tasks.items() if step in values}
        store.add("validation", step, [scored_task(name, due[name][step]) for name in due])
        records += [_record(name, step, values) | fields for name, values in due.items()]
    store.add_excerpts(
        (name, map(question.format, range(len(values[min(values)]))))
        for name, values in tasks.items()
    )
    append(run_dir, records)
    return run_dir


def _record(name, step, values):
    metric, scores = name.rpartition("/")[2], DocumentScores.of_values(values[step])
    record = {"kind": "task", "step": step, "set": name, "fingerprint": name, "seconds": 0.5}
    record |= {"metric": metric, "higher_is_better": True, "cut_documents": 2}
    record |= {"documents": len(scores), "paired_documents": len(scores) * (0 in values)}
    estimates = {"value": estimate(scores)}
    if 0 in values:
        estimates["delta"] = estimate(differences(scores, DocumentScores.of_values(values[0])))
    for field, value in estimates.items():
        low, high = value.interval()
        record |= {field: value.mean, f"{field}_low": low, f"{field}_high": high}
        record["stderr" if field == "value" else "delta_stderr"] = value.stderr
    return record
