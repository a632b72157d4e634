"""Checks that a disturbed run ended bit for bit as the undisturbed one did."""

from collections import Counter
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch

from heldout.trainer.tracking.scores import key_of, scores_folder
from heldout.trainer.tracking.status import read_status
from heldout.trainer.validation.documents import DocumentStore
from tests.runs import curves, state, tensors


def assert_nothing_lost(run_dir, undisturbed):
    ours, theirs = {"run_dir": run_dir}, {"run_dir": undisturbed}
    assert read_status(run_dir).state == "finished"
    assert set(Counter(map(key_of, curves(ours))).values()) == {1}
    _assert_same_records(curves(ours), curves(theirs))
    assert state(ours) == state(theirs)
    torch.testing.assert_close(tensors(ours, ""), tensors(theirs, ""), rtol=0, atol=0)
    np.testing.assert_equal(_document_scores(run_dir), _document_scores(undisturbed))
    if scores_folder(undisturbed).exists():
        (records, documents), expected = _added_scores(run_dir), _added_scores(undisturbed)
        _assert_same_records(records, expected[0])
        np.testing.assert_equal(documents, expected[1])


def _added_scores(run_dir):
    """The scorer's records and document scores, less those that the trainer's take the place of.

    If a pause cuts a round short, the scorer may score its sets before the resumed trainer does.
    """
    records = sorted(curves({"run_dir": scores_folder(run_dir)}), key=key_of)
    assert set(Counter(map(key_of, records)).values()) == {1}
    trained, own = set(map(key_of, curves({"run_dir": run_dir}))), _document_scores(run_dir)
    documents = {
        (file, name): scores
        for file, sets in _document_scores(scores_folder(run_dir)).items()
        for name, scores in sets.items()
        if name not in own.get(file, ())
    }
    return [record for record in records if key_of(record) not in trained], documents


def _assert_same_records(ours, theirs):
    for our, their in zip_longest(ours, theirs):
        assert our == their, f"the first record to differ is\n{our}\nin place of\n{their}"


def _document_scores(folder):
    store, found = DocumentStore(Path(folder)), {}
    for path in store.folder.glob("*-step-*.parquet"):
        kind, step = path.stem.split("-step-")
        found[path.name] = {name: asdict(s) for name, s in store.read(kind, int(step)).items()}
    assert found
    return found
