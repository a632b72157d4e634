"""Runs store fingerprints, and resume by the order of rows, so neither may ever change.

The expected values are from commit 81970fa, whose cache held a whole source in one entry, and which
shuffled every source in one piece.
"""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from heldout.data.holdout import hold_out
from heldout.data.rows import buckets
from heldout.data.rows.blend import TrainingRows
from heldout.data.rows.packing import ValidationRows
from heldout.data.tokens import corpus as corpus_module
from heldout.data.tokens import fingerprints
from tests.data.helpers import BYTES, EOS, TEMPLATE, chat, read, write_jsonl
from tests.data.tokens.test_token_files import MEGATRON
from tests.runs import texts

pytestmark = pytest.mark.slow

EXPECTED = {
    "text": "3e77acb122a9 e57a726cac97 548af0e61172 d0e2bb962653 5467643e2943 ff7c991671bb",
    "chat": "2c70f5cc9619 3134b0ebe68d 000d0613839b 33f082e6cc76 dac24e236618 03786ff91b08",
    "tokens": "487c6dfc5701 be9702642b6d c897b81f33e0 5a11772ce15f bd8d15c34bf8 9f82e67f43dd",
    "megatron": "3e31f76b08f8 18b1b8aa949b 6d529b052b35 5ca5dd016f1d dee025108dc2 79768e7c6cc3",
    "split": "257460e78ca7 8b490fbaacf3 db22299636a6",
}


def source(kind, folder):
    if kind == "megatron":
        return read([MEGATRON / "narrow", MEGATRON / "wide"], vocab_size=70_001)
    words = texts(400, seed=kind)
    files = [words[:150], [None, *words[150:151]], [], [*words[151:], *words[:9]]]
    if kind == "tokens":
        for k, part in enumerate(files):
            ids = [i for text in filter(None, part) for i in (*text.encode(), EOS)]
            np.array(ids, "uint16").tofile(folder / f"{k}.bin")
        return read(folder / "*.bin", dtype="uint16")
    options = {"split_by": "topic"} if kind == "split" else {}
    if kind == "chat":
        options, files = (
            {"chat_template": TEMPLATE},
            [[*map(asked, filter(None, p))] for p in files],
        )
    if kind == "split":
        files = [[{"text": t, "topic": len(t) % 3} for t in filter(None, part)] for part in files]
    return read([write_jsonl(folder / f"{k}.jsonl", p) for k, p in enumerate(files)], **options)


def asked(text):
    return chat(text * 3, text[:5], "and?", text) if text[0] == "a" else chat(text, text[::2])


def digest(rows):
    arrays = (np.asarray(array, "<i8").tobytes() for row in rows for array in row[:5])
    return hashlib.sha256(b"".join(arrays)).hexdigest()[:12]


def observed(corpus):
    kept, held = (part["a"] for part in hold_out({"a": corpus}, {"a": 0.1}, seed=3))
    found = [each.fingerprint[:12] for each in (corpus, kept, held)]
    for each in (corpus, kept):
        rows = TrainingRows({"a": each}, {}, seq_len=48, seed=5, mask_documents=True)
        found.append(digest(rows[i] for i in range(0, 1500, 3)))
    return [*found, digest(ValidationRows(held, 48))]


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_DOCUMENTS", 64)
    monkeypatch.setattr(corpus_module, "CHUNK", 50)
    monkeypatch.setattr(corpus_module, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(fingerprints, "_LARGE_DOCUMENTS", 0)


KINDS = ["text", "chat", "tokens", "megatron"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_small_source_has_the_fingerprints_and_rows_that_it_always_had(tmp_path, kind):
    assert observed(source(kind, tmp_path)) == EXPECTED[kind].split()


def test_the_sets_of_a_split_keep_their_fingerprints(tmp_path, all_are_large):
    parts = source("split", tmp_path).split().values()
    assert [part.fingerprint[:12] for part in parts] == EXPECTED["split"].split()


@pytest.mark.parametrize("kind", KINDS[:3])
def test_an_earlier_run_keeps_them_on_a_large_source_too(tmp_path, kind, all_are_large):
    corpus = source(kind, tmp_path)
    new = observed(corpus)  # first, so that what it caches could be mistaken for the old values
    assert observed(replace(corpus, in_one_piece=True)) == EXPECTED[kind].split() != new
    assert observed(source(kind, tmp_path)) == new


def test_a_large_source_s_fingerprint_follows_its_documents_and_not_its_files(
    tmp_path, all_are_large
):
    def fingerprint(*files):
        paths = [write_jsonl(tmp_path / f"{k}.jsonl", texts) for k, texts in enumerate(files)]
        return read(paths).fingerprint

    # Its streams: the tokens, no roles, and each document's length and key.
    prime, words = 0x37BCB814164D8399F768093, [b"ab", b"c"]
    tokens = b"a\0b\0c\0"
    index = b"".join(len(w).to_bytes(8, "little") + hashlib.sha256(w).digest()[:8] for w in words)
    content = f"{int.from_bytes(tokens) % prime} 6 0 0 {int.from_bytes(index) % prime} 32"
    expected = hashlib.sha256((BYTES.fingerprint + content).encode()).hexdigest()
    assert fingerprint(["ab", "c"]) == fingerprint(["ab"], [], [None, "c"]) == expected
    others = [fingerprint(["a", "bc"]), fingerprint(["c"], ["ab"]), fingerprint(["ab"], ["d"])]
    assert len({expected, *others}) == 4
