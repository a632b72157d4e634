import os
import pickle
import resource
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest

from heldout.data.errors import DataError
from heldout.data.tokens import cache, tokenising
from heldout.data.tokens.tokenizer import load_tokenizer
from tests.data.helpers import BOS, EOS, corpus_of, read, texts_of, tokens_of, write_jsonl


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
    monkeypatch.setattr(tokenising, "_BATCH_DOCUMENTS", 3)
    texts = [str(k) * (k % 7 + 1) for k in range(50)]
    paths = [write_jsonl(tmp_path / f"{k}.jsonl", texts[k : k + 25]) for k in (0, 25)]
    assert texts_of(read(paths)) == texts


def test_the_fingerprint_follows_content_boundaries_and_tokenizer(tmp_path):
    corpora = [corpus_of(tmp_path, texts) for texts in (["ab", "c"], ["ab", "d"], ["a", "bc"])]
    corpora.append(corpus_of(tmp_path, ["ab", "c"], load_tokenizer("bytes", eos_id=257)))
    assert len({corpus.fingerprint for corpus in corpora}) == 4


def test_a_remembered_hash_spares_a_read_but_never_hides_an_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(cache, "_HASH_BLOCK", 1 << 20)
    path = write_jsonl(tmp_path / "a.jsonl", ["a" * (1 << 21), "old"])
    os.utime(path, (1000, 1000))
    read(path)
    with monkeypatch.context() as patch:
        patch.delattr(cache, "_hash_file")
        assert read(path).excerpt(1) == "old"
    write_jsonl(path, ["a" * (1 << 21), "new"])
    os.utime(path, (1000, 1000))
    assert read(path).excerpt(1) == "new"


@pytest.mark.parametrize(("records", "cause"), [([], "jsonl; add"), (["", None], "all 2 are null")])
def test_a_source_without_documents_is_refused_by_name(tmp_path, records, cause):
    with pytest.raises(DataError, match=f"^set: no documents in .*{cause}"):
        corpus_of(tmp_path, records)


def test_text_beyond_the_models_vocabulary_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"set\.jsonl:2: token id 195 is outside .* of 128"):
        corpus_of(tmp_path, ["a", "é"], vocab_size=128)


def test_a_damaged_entry_is_built_again(tmp_path):
    corpus_of(tmp_path, ["abc"])
    (tokens,) = Path(os.environ["HELDOUT_CACHE"]).rglob("tokens.bin")
    tokens.write_bytes(b"ab")
    assert texts_of(corpus_of(tmp_path, ["abc"])) == ["abc"]


def test_a_file_that_changes_while_it_is_read_leaves_no_entry(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a"])
    with pytest.raises(DataError, match="changed while it was read"):
        read(path, progress=lambda _: write_jsonl(path, ["longer"]))
    assert not list(Path(os.environ["HELDOUT_CACHE"]).rglob("*.bin"))


def test_an_unusable_cache_folder_names_the_setting(tmp_path):
    with pytest.raises(DataError, match=r"set data\.cache_dir"):
        corpus_of(tmp_path, ["a"], cache_dir=tmp_path / "set.jsonl")


JOB = """
import os, sys, time
from tests.data.helpers import read
def progress(size):
    os._exit(9) if sys.argv[2] == "die" else (print("built", end=" "), time.sleep(1))
print(read(sys.argv[1], progress=progress).excerpt(0))
"""


@pytest.mark.slow
def test_after_a_killed_job_several_start_together_and_one_builds(tmp_path):
    command = [sys.executable, "-c", JOB, write_jsonl(tmp_path / "a.jsonl", ["abc"])]
    options = {"cwd": Path(__file__).parents[3], "stdout": subprocess.PIPE, "text": True}
    assert subprocess.run([*command, "die"], **options).returncode == 9
    jobs = [subprocess.Popen([*command, "live"], **options) for _ in range(3)]
    assert sorted(job.communicate()[0] for job in jobs) == ["abc\n", "abc\n", "built abc\n"]


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize("other_node", ["finishes", "is killed"])
def test_two_nodes_whose_locks_do_not_meet_leave_one_whole_entry(
    tmp_path, monkeypatch, other_node, damaged
):
    monkeypatch.setattr("heldout.data.tokens.cache.FileLock", nullcontext)
    path = write_jsonl(tmp_path / "a.jsonl", ["abc", "de"])
    cache = Path(os.environ["HELDOUT_CACHE"])
    if damaged:
        read(path)
        next(cache.rglob("tokens.bin")).write_bytes(b"ab")
    theirs = []

    def in_the_middle_of_ours(size):
        if other_node == "finishes":
            theirs.append(read(path))
            return
        with patch("shutil.rmtree"), pytest.raises(ZeroDivisionError):  # it clears nothing away
            read(path, progress=lambda size: 1 / 0)

    ours = read(path, progress=in_the_middle_of_ours)
    again = read(path, progress=lambda size: pytest.fail("the entry was not whole"))
    for corpus in (ours, again, *theirs):
        assert texts_of(corpus) == ["abc", "de"]
    assert len([entry for entry in (cache / "tokens").iterdir() if entry.is_dir()]) == 1


def test_a_killed_jobs_partial_entry_gives_its_room_back_before_a_new_build(tmp_path):
    path, cache = write_jsonl(tmp_path / "a.jsonl", ["abc"]), Path(os.environ["HELDOUT_CACHE"])
    with patch("shutil.rmtree"), pytest.raises(ZeroDivisionError):
        read(path, progress=lambda size: 1 / 0)
    (partial,) = cache.rglob("*.partial")
    for left in (partial, *partial.iterdir()):
        os.utime(left, (0, 0))
    still_there = []
    read(path, progress=lambda size: still_there.append(partial.exists()))
    assert still_there == [False]


@pytest.mark.slow
def test_500_open_sets_fit_in_few_file_descriptors(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        corpora = [corpus_of(tmp_path, [str(k)]) for k in range(500)]
        assert [corpus.excerpt(0) for corpus in corpora] == [str(k) for k in range(500)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_pickled_corpus_maps_its_tokens_instead_of_carrying_them(tmp_path):
    pickled = pickle.dumps(corpus_of(tmp_path, ["x" * 500_000]))
    assert len(pickled) < 50_000
    assert texts_of(pickle.loads(pickled)) == ["x" * 500_000]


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
