"""A source of several buckets: every document once an epoch, well mixed, in bounded memory."""

import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heldout.data.holdout import hold_out
from heldout.data.rows import buckets
from heldout.data.rows.buckets import Buckets
from heldout.data.rows.row import NO_TARGET
from heldout.data.rows.shuffle import permutation
from heldout.data.tokens import corpus as corpus_module
from heldout.data.tokens.cache import folder as cache
from tests.data.helpers import BOS, EOS, TEMPLATE, chat, read, write_jsonl
from tests.data.rows.test_blend import targets, training
from tests.data.rows.test_heaviest_batch import counted, pairs
from tests.data.rows.test_packing import segments
from tests.runs import texts


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_DOCUMENTS", 64)
    monkeypatch.setattr(corpus_module, "CHUNK", 64)
    monkeypatch.setattr(corpus_module, "_WORTH_REMEMBERING", 0)


def in_files(folder, records, cuts=(100, 101, 250), **options):
    edges = zip((0, *cuts), (*cuts, None), strict=True)
    return read([write_jsonl(folder / f"{a}-{b}.jsonl", records[a:b]) for a, b in edges], **options)


@settings(max_examples=30)
@given(documents=st.integers(1, 3000), count=st.integers(1, 12))
def test_the_buckets_hold_each_document_once(documents, count):
    dealt = Buckets(documents, count)
    members = [dealt.members(bucket) for bucket in range(count)]
    assert np.sort(np.concatenate(members)).tolist() == list(range(documents))
    assert all((dealt.owners(own) == bucket).all() for bucket, own in enumerate(members))
    assert max(map(len, members)) - min(map(len, members)) <= 16


def split_mix(value):
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value = (value ^ value >> shift) * factor % 2**64
    return value ^ value >> 31


@pytest.mark.parametrize("held_out", [0, 30])
def test_text_comes_in_the_stated_order_with_every_target_once(tmp_path, small_buckets, held_out):
    words = [f"{k} {text}" for k, text in enumerate(texts(330))]
    corpus = in_files(tmp_path, words)
    if held_out:
        corpus, held = (part["a"] for part in hold_out({"a": corpus}, {"a": held_out}, seed=0))
        gone = {bytes(held.document(i)[1:-1].tolist()).decode() for i in range(held_out)}
        words = [text for text in words if text not in gone]
    count, expected = -(-len(words) // 64), []
    owners = [(k // 16 - split_mix(k // 16 // count)) % count for k in range(len(words))]
    for epoch in range(2):
        for bucket in permutation(count, 7, "train", epoch, "buckets").tolist():
            own = [text for text, owner in zip(words, owners, strict=True) if owner == bucket]
            expected += [own[k] for k in permutation(len(own), 7, "train", epoch, bucket)]
    assert sorted(expected) == sorted(words * 2) and len(words) == 330 - held_out

    stream = [token for text in expected for token in (*text.encode(), EOS)]
    rows, length = training(corpus, seq_len=100, seed=7), len(stream) // 100
    assert [token for row in targets(rows, range(length)) for token in row] == stream[
        : 100 * length
    ]
    assert rows[0].inputs[0] == BOS and rows.epochs(1)["train"] == 200 / len(stream)
    assert pairs(rows.shapes(5)) == counted(rows[i] for i in range(5))


@pytest.mark.slow
@pytest.mark.parametrize("buckets_in_a_pass", [2, 100])
def test_each_epoch_of_chats_has_every_reply_once(
    tmp_path, small_buckets, monkeypatch, buckets_in_a_pass
):
    monkeypatch.setattr("heldout.data.rows.epochs._COUNTS_AT_ONCE", 64 * buckets_in_a_pass)
    said = [f"{k}:{text}" for k, text in enumerate(texts(300))]
    records = [chat("q" * (k % 150 + 1), text) for k, text in enumerate(said)]
    records[::50] = [chat("no reply")] * 6
    del said[::50]
    rows = training(in_files(tmp_path, records, chat_template=TEMPLATE), seq_len=64)
    each, orders = round(1 / rows.epochs(1)["train"]), []
    for epoch in range(2):
        found = [s for i in range(each) for s in segments(rows[epoch * each + i])]
        scored = [[t for t in part if t != NO_TARGET] for *_, part in found]
        assert all(scored)
        assert sorted(t for part in scored for t in part) == sorted(
            token for text in said for token in (*text.encode(), EOS)
        )
        orders.append([document for document, *_ in found])
    assert orders[0] != orders[1] and len(set(orders[0])) == len(said)
    assert pairs(rows.shapes(5)) == counted(rows[i] for i in range(5))


@pytest.mark.slow
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_row_depends_on_neither_the_files_nor_earlier_reads(tmp_path, small_buckets, is_chat):
    records = [chat("q", text) if is_chat else text for text in texts(300)]
    options = {"chat_template": TEMPLATE} if is_chat else {}
    forwards = targets(training(in_files(tmp_path, records, **options), seq_len=64), range(400))
    other = training(in_files(tmp_path, records, cuts=[7], **options), seq_len=64)
    wanted = np.random.default_rng(0).permutation(400)[:60].tolist()
    assert targets(other, wanted) == [forwards[i] for i in wanted]


def test_each_bucket_is_read_once_and_before_its_first_row(tmp_path, small_buckets, monkeypatch):
    rows, read_at, members = training(in_files(tmp_path, ["seven.."] * 320)), [], Buckets.members
    monkeypatch.setattr(Buckets, "members", lambda *args: read_at.append(0) or members(*args))
    for i in range(320):  # a document fills a row, so a bucket has 64 rows
        rows[i]
        rows._rows["train"]._reader.submit(int).result()  # waits for any read that has begun
        assert len(read_at) == (i + 31) // 64 + 1


@pytest.mark.slow
@pytest.mark.parametrize("topics", [2, 100, 20_000])
def test_a_source_sorted_by_topic_is_mixed_as_by_a_true_shuffle(topics):
    """Batches of 1,024 documents, from two of an epoch's 16 buckets."""
    dealt, size = Buckets(16 * buckets.BUCKET_DOCUMENTS, 16), 1024
    own = [dealt.members(bucket) for bucket in (3, 11)]
    order = np.concatenate([members[permutation(len(members), k)] for k, members in enumerate(own)])
    batches = (order * topics // dealt.documents).reshape(-1, size)
    squares = sum(
        np.square(np.bincount(b, minlength=topics) / size - 1 / topics).sum() for b in batches
    )
    binomial = (1 - 1 / topics) / size  # summed over the topics
    assert 0.85 < squares / len(batches) / binomial < 1.15


@pytest.mark.slow
def test_memory_does_not_grow_with_the_source(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_DOCUMENTS", 4096)
    monkeypatch.setattr(corpus_module, "CHUNK", 4096)
    monkeypatch.setattr(corpus_module, "_WORTH_REMEMBERING", 0)

    monkeypatch.setattr(cache, "_WORTH_REMEMBERING", 0)

    def start(path):
        corpus = read(path, dtype="uint16")
        rows = training(corpus)
        assert corpus.fingerprint and rows[0] and rows[len(corpus)] and rows.shapes(10**6)

    def peak(count):
        path = tmp_path / f"{count}.bin"
        np.tile(np.array([97, EOS], "uint16"), count).tofile(path)
        os.utime(path, (1000, 1000))
        start(path)
        tracemalloc.start()
        start(path)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(1_200_000)[0] - peak(200_000)[0] < 1_000_000  # a byte for each further document
