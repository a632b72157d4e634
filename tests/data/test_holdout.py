import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from heldout.data.errors import DataError
from heldout.data.holdout import hold_out
from heldout.data.tokens.tokenizer import load_tokenizer
from tests.data.helpers import EOS, TEMPLATE, chat, corpus_of, read, texts_of, tokens_of

TEXTS = [f"document {k}" for k in range(100)]


def split(corpus, amount, seed=0):
    training, held = hold_out({"a": corpus}, {"a": amount}, seed)
    return training["a"], held["a"]


def held_texts(corpus, amount=10, seed=0):
    return set(texts_of(split(corpus, amount, seed)[1]))


def token_file(path, texts, dtype="uint16"):
    np.array([token for text in texts for token in (*text.encode(), EOS)], dtype).tofile(path)
    return read(path, dtype=dtype)


@pytest.mark.parametrize(("amount", "count"), [(0.05, 5), (0.29, 29), (0.006, 1), (1, 1), (99, 99)])
def test_a_fraction_or_a_count_divides_the_documents_in_their_order(tmp_path, amount, count):
    training, held = map(texts_of, split(corpus_of(tmp_path, TEXTS), amount))
    assert len(held) == count
    assert held == [text for text in TEXTS if text in held]
    assert training == [text for text in TEXTS if text not in held]


def test_the_choice_never_changes_since_a_resumed_run_depends_on_it(tmp_path):
    def digest(text, order):
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], order)

    def draw(text):  # SplitMix64's output function, in Python's own integers
        x = digest(text, "little") ^ digest("holdout 7", "big")
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    assert held_texts(corpus_of(tmp_path, TEXTS), seed=7) == set(sorted(TEXTS, key=draw)[:10])


def test_a_conversations_key_never_changes_either(tmp_path):
    corpus = corpus_of(tmp_path, [chat("Où?", "Là")], chat_template=TEMPLATE)
    content = '[[{"content": "Où?", "role": "user"}, {"content": "Là", "role": "assistant"}], null]'
    assert corpus.index["key"].tobytes() == hashlib.sha256(content.encode()).digest()[:8]


def test_the_choice_follows_content_and_seed_and_not_the_files(tmp_path):
    corpus = corpus_of(tmp_path, TEXTS)
    for name, texts in [("a.parquet", TEXTS[:40:-1]), ("b.parquet", TEXTS[:41])]:
        pq.write_table(pa.table({"text": texts}), tmp_path / name)
    assert held_texts(read(tmp_path / "*.parquet")) == held_texts(corpus)
    assert held_texts(corpus, seed=1) != held_texts(corpus)
    assert held_texts(corpus) < held_texts(corpus, 20)
    assert split(corpus, 10, 1)[0].fingerprint != split(corpus, 10)[0].fingerprint


def test_a_token_file_is_divided_by_content_whatever_its_dtype_and_order(tmp_path):
    held = held_texts(token_file(tmp_path / "a.bin", TEXTS))
    assert len(held) == 10
    assert held_texts(token_file(tmp_path / "b.bin", TEXTS[::-1], "int64")) == held


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "chat", "tokens"])
def test_copies_fall_on_one_side(tmp_path, kind):
    texts = TEXTS * 3
    if kind == "tokens":
        corpus = token_file(tmp_path / "a.bin", texts)
    elif kind == "chat":
        corpus = corpus_of(tmp_path, [chat("q", text) for text in texts], chat_template=TEMPLATE)
    else:
        corpus = corpus_of(tmp_path, texts)
    training, held = map(tokens_of, split(corpus, 10))
    assert (len(training), len(held)) == (288, 12)
    assert not [document for document in held if document in training]


def test_texts_that_the_tokenizer_makes_equal_fall_on_one_side(tmp_path):
    words = {word: k for k, word in enumerate("abcdefghij")}
    lowercasing = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="a"))
    lowercasing.normalizer = tokenizers.normalizers.Lowercase()
    lowercasing.add_special_tokens(["<eos>"])
    lowercasing.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path / "tokenizer.json"), eos_id=10)
    training, held = map(
        tokens_of, split(corpus_of(tmp_path, "abcdefghijABCDEFGHIJ", tokenizer), 1)
    )
    assert len(held) == 2 and held[0] == held[1] and held[0] not in training


def test_no_source_trains_on_what_another_holds_out(tmp_path, caplog):
    corpora = {
        "a": corpus_of(tmp_path, TEXTS),
        "b": corpus_of(tmp_path, TEXTS[20:]),
        "tokens": token_file(tmp_path / "a.bin", TEXTS),
        "other": corpus_of(tmp_path, ["unrelated"]),
    }
    training, held = hold_out(corpora, {"a": 10, "b": 30}, 0)
    assert {name: len(part) for name, part in held.items()} == {"a": 10, "b": 30}
    out = {*texts_of(held["a"]), *texts_of(held["b"])}
    for name in ("a", "b", "tokens"):
        assert texts_of(training[name]) == [t for t in texts_of(corpora[name]) if t not in out]
    assert training["other"] is corpora["other"]
    assert f"not training on {len(out)} document(s) that another source holds out" in caplog.text


@pytest.mark.parametrize(
    ("texts", "amount", "cause"),
    [
        (TEXTS, 0.004, "holdout 0.004 of 100 .* holds out none"),
        (TEXTS, 0.999, "leaves none to train on"),
        (TEXTS, 100, "leaves none to train on"),
        (["same"] * 5, 1, "the rest are copies"),
    ],
)
def test_an_empty_side_is_refused(tmp_path, texts, amount, cause):
    with pytest.raises(DataError, match=f"^set: .*{cause}"):
        split(corpus_of(tmp_path, texts), amount)


def test_a_source_that_another_holds_out_entirely_is_refused(tmp_path):
    corpus = corpus_of(tmp_path, TEXTS)
    corpora = {"a": corpus, "b": corpus_of(tmp_path, held_texts(corpus))}
    with pytest.raises(DataError, match="every document is held out"):
        hold_out(corpora, {"a": 10}, 0)
