import resource

import pytest

from heldout.data.errors import DataError
from heldout.data.tokens import tokenising
from heldout.data.tokens.tokenizer import load_tokenizer
from tests.data.helpers import BOS, BYTES, EOS, corpus_of, read, texts_of, tokens_of, write_jsonl


def test_a_corpus_describes_each_document(tmp_path):
    corpus = corpus_of(tmp_path, ["ab", None, "é" * 300])
    assert tokens_of(corpus)[0] == [BOS, 97, 98, EOS]
    assert corpus.targets.tolist() == [3, 601]
    assert corpus.utf8_bytes.tolist() == [2, 600]
    assert corpus.origins([1, 0]) == ([str(tmp_path / "set.jsonl")] * 2, [3, 1])
    assert [corpus.excerpt(0), corpus.excerpt(1)] == ["ab", "é" * 200]


def test_text_is_tokenised_once_and_skipped_documents_are_always_counted(tmp_path, caplog):
    path = write_jsonl(tmp_path / "a.jsonl", ["abc", "", None, "é"])
    first, second = [], []
    read(path, progress=first.append)
    moved = path.rename(tmp_path / "b.jsonl")
    assert texts_of(read(moved, progress=second.append)) == ["abc", "é"]
    assert (sum(first), second) == (5, [])
    assert caplog.messages == [
        f"set: skipped 2 null or empty documents (the first is {file}:2)" for file in (path, moved)
    ]


def test_documents_keep_their_order_across_batches_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr("heldout.data.tokens.batch_encoder._BATCH_DOCUMENTS", 3)
    texts = [str(k) * (k % 7 + 1) for k in range(50)]
    paths = [write_jsonl(tmp_path / f"{k}.jsonl", texts[k : k + 25]) for k in (0, 25)]
    assert texts_of(read(paths)) == texts


def test_the_fingerprint_follows_content_boundaries_and_tokenizer(tmp_path):
    corpora = [corpus_of(tmp_path, texts) for texts in (["ab", "c"], ["ab", "d"], ["a", "bc"])]
    corpora.append(corpus_of(tmp_path, ["ab", "c"], load_tokenizer("bytes", eos_id=257)))
    assert len({corpus.fingerprint for corpus in corpora}) == 4


@pytest.mark.parametrize(("records", "cause"), [([], "jsonl; add"), (["", None], "all 2 are null")])
def test_a_source_without_documents_is_refused_by_name(tmp_path, records, cause):
    with pytest.raises(DataError, match=f"^set: no documents in .*{cause}"):
        corpus_of(tmp_path, records)


def test_text_beyond_the_models_vocabulary_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"set\.jsonl:2: token id 195 is outside .* of 128"):
        corpus_of(tmp_path, ["a", "é"], vocab_size=128)


@pytest.mark.slow
def test_500_open_sets_fit_in_few_file_descriptors(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        corpora = [corpus_of(tmp_path, [str(k)]) for k in range(500)]
        assert [corpus.excerpt(0) for corpus in corpora] == [str(k) for k in range(500)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def domains(*pairs):
    return [{"text": text, "meta": {"domain": domain}} for domain, text in pairs]


def test_split_by_gives_a_set_per_value_that_depends_only_on_its_own_documents(tmp_path):
    records = domains(("web", "a"), (2024, "b"), ("web", "c"), ("code", "d"))
    parts = corpus_of(tmp_path, records, split_by="meta.domain").split()
    found = [(name, texts_of(part)) for name, part in parts.items()]
    assert found == [("2024", ["b"]), ("code", ["d"]), ("web", ["a", "c"])]
    assert parts["web"].origins([0, 1])[1] == [1, 3]
    assert parts["web"].fingerprint == corpus_of(tmp_path, ["a", "c"]).fingerprint
    assert len({part.fingerprint for part in parts.values()}) == 3


def test_split_by_refuses_a_missing_value_and_too_many(tmp_path, monkeypatch):
    with pytest.raises(DataError, match=r":2: split_by field .* cannot name a set"):
        corpus_of(tmp_path, domains(("web", "a"), (None, "b")), split_by="meta.domain")
    monkeypatch.setattr(tokenising, "MAX_SPLIT_VALUES", 2)
    with pytest.raises(DataError, match=r":3: .*more than 2 values"):
        corpus_of(tmp_path, ["a", "b", "c"], split_by="text")


def test_what_is_said_of_a_source_covers_all_its_files(tmp_path, caplog, monkeypatch):
    files = [
        [{"title": "a", "kind": "x"}],
        [{"body": "b</s>", "kind": "y"}, {"title": "", "kind": "y"}],
        [{"title": None, "kind": "x"}, {"title": "</s>", "kind": "x"}],
    ]
    eos = BYTES.special_tokens["eos_token"]
    paths = [write_jsonl(tmp_path / f"{k}.jsonl", records) for k, records in enumerate(files)]
    for path in paths:
        path.write_text(path.read_text().replace("</s>", eos))
    parts = read(paths, text_field=["title", "body"], split_by="kind").split()
    assert {name: texts_of(part) for name, part in parts.items()} == {
        "x": ["a", eos],
        "y": [f"b{eos}"],
    }
    assert parts["x"].origins([0, 1]) == ([str(paths[0]), str(paths[2])], [1, 2])
    assert f"skipped 2 null or empty documents (the first is {paths[1]}:2)" in caplog.text
    assert f"in 2 documents (the first is {paths[1]}:1), a special token" in caplog.text
    with pytest.raises(DataError, match='no record has the field "body"'):
        read(paths[::2], text_field=["title", "body"])
    monkeypatch.setattr(tokenising, "MAX_SPLIT_VALUES", 1)
    with pytest.raises(DataError, match="more than 1 values"):
        read(paths, text_field=["title", "body"], split_by="kind")


def test_the_first_file_decides_the_fields_of_a_cached_one(tmp_path):
    both = write_jsonl(tmp_path / "both.jsonl", [{"text": "t", "prompt": "p", "completion": "c"}])
    plain = write_jsonl(tmp_path / "plain.jsonl", ["x"])
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "q", "completion": "a"}])
    assert texts_of(read([plain, both])) == ["x", "t"]
    assert texts_of(read([pairs, both])) == ["qa", "pc"]
