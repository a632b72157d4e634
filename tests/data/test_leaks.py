import numpy as np

from heldout.data.leaks import find_leaks
from heldout.data.tokens import corpus as corpus_module
from tests.data.helpers import EOS, TEMPLATE, chat, corpus_of, read


def test_only_exact_copies_are_leaks_whatever_form_the_training_data_has(tmp_path):
    long = "x" * 200
    np.array([*b"raw", EOS], np.int32).tofile(tmp_path / "a.bin")
    train = [
        corpus_of(tmp_path, ["shared", "a" + long, "only here"]),
        read(tmp_path / "a.bin", dtype="int32"),
        corpus_of(tmp_path, [chat("q", "a")], chat_template=TEMPLATE),
    ]
    sets = {
        "text": corpus_of(tmp_path, ["b" + long, "raw", "share", "shared", "shared"]),
        "chat": corpus_of(tmp_path, [chat("q", "b"), chat("q", "a")], chat_template=TEMPLATE),
        "clean": corpus_of(tmp_path, ["new"]),
    }
    leaked = {name: found.tolist() for name, found in find_leaks(train, sets).items()}
    assert leaked == {"text": [1, 3, 4], "chat": [1], "clean": []}


def test_nothing_leaks_without_training_data_or_sets(tmp_path):
    corpus = corpus_of(tmp_path, ["a"])
    assert find_leaks([], {"a": corpus})["a"].tolist() == []
    assert find_leaks([corpus], {}) == {}


def test_copies_are_found_among_documents_that_differ_in_one_place(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "CHUNK", 7)
    texts = ["x" * k + "y" + "x" * (59 - k) for k in range(60)]
    train = [corpus_of(tmp_path, texts[3:58])]
    sets = {"a": corpus_of(tmp_path, texts[:5]), "b": corpus_of(tmp_path, texts[50::3])}
    leaked = {name: found.tolist() for name, found in find_leaks(train, sets).items()}
    assert leaked == {"a": [3, 4], "b": [0, 1, 2]}
