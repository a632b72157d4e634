"""Which files are tokenised, and by which of the processes that open a source."""

import os
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from heldout.data.config import Source
from heldout.data.errors import DataError
from heldout.data.tokens import shards
from heldout.data.tokens.cache import folder as cache
from heldout.data.tokens.sources import help_to_prepare
from tests.data.helpers import BYTES, corpus_of, no_lock, read, texts_of, write_jsonl
from tests.ranks import run_ranks, try_ranks


def tokenised(path):
    """The source's texts, and the bytes of them that had to be tokenised."""
    sizes = []
    return texts_of(read(path, progress=sizes.append)), sum(sizes)


@pytest.mark.slow
def test_of_many_files_only_a_new_or_changed_one_is_tokenised(tmp_path):
    texts = [f"text {k:03}" for k in range(100)]
    for k, text in enumerate(texts):
        write_jsonl(tmp_path / f"{2 * k:03}.jsonl", [text])
    assert tokenised(tmp_path) == (texts, 800)
    write_jsonl(tmp_path / "001.jsonl", ["new"])
    assert tokenised(tmp_path) == ([texts[0], "new", *texts[1:]], 3)
    write_jsonl(tmp_path / "000.jsonl", ["other"])
    assert tokenised(tmp_path) == (["other", "new", *texts[1:]], 5)
    (tmp_path / "002.jsonl").unlink()
    assert tokenised(tmp_path) == (["other", "new", *texts[2:]], 0)


def test_copies_of_a_file_are_tokenised_once(tmp_path):
    for k, text in enumerate("aabab"):
        write_jsonl(tmp_path / f"{k}.jsonl", [text])
    assert tokenised(tmp_path) == (list("aabab"), 2)


def test_very_many_small_files_share_entries_and_a_change_costs_one_run(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_MOST_SMALL_SHARDS", 50)
    monkeypatch.setattr(shards, "_FILES_IN_A_RUN", 8)
    texts = [f"text {k:03}" for k in range(200)]
    for k, text in enumerate(texts):
        (tmp_path / f"{k:03}.txt").write_text(text)
    corpus = read(tmp_path)
    assert texts_of(corpus) == texts and 10 < len(corpus.store.shards) < 50
    assert corpus.origins([77, 199])[0] == [str(tmp_path / "077.txt"), str(tmp_path / "199.txt")]
    (tmp_path / "000.txt").unlink()
    found, size = tokenised(tmp_path)
    assert found == texts[1:] and size == 8 * (len(corpus.store.shards[0].files) - 1)


def test_a_remembered_hash_spares_a_read_but_never_hides_an_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(cache, "_HASH_BLOCK", 1 << 20)
    path = write_jsonl(tmp_path / "a.jsonl", ["a" * (1 << 21), "old"])
    os.utime(path, (1000, 1000))
    read(path)
    with monkeypatch.context() as patch:
        patch.delattr(cache, "hash_file")
        assert read(path).excerpt(1) == "old"
    write_jsonl(path, ["a" * (1 << 21), "new"])
    os.utime(path, (1000, 1000))
    assert read(path).excerpt(1) == "new"


def test_a_file_that_changes_while_it_is_read_leaves_no_entry(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a"])
    with pytest.raises(DataError, match="changed while it was read"):
        read(path, progress=lambda _: write_jsonl(path, ["longer"]))
    assert not list(Path(os.environ["HELDOUT_CACHE"]).rglob("*.bin"))


def test_an_unusable_cache_folder_names_the_setting(tmp_path):
    with pytest.raises(DataError, match=r"set data\.cache_dir"):
        corpus_of(tmp_path, ["a"], cache_dir=tmp_path / "set.jsonl")


def job(path, dies):
    """The first document, and whether this process tokenised it."""
    built = []

    def progress(size):
        if dies:
            os._exit(9)
        built.append(size)
        time.sleep(1)  # so that the others find it at work

    return read(path, progress=progress).excerpt(0), bool(built)


@pytest.mark.slow
def test_after_a_killed_job_several_start_together_and_one_builds(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["abc"])
    assert try_ranks(1, job, path, True)[0].exit_code == 9
    assert sorted(run_ranks(3, job, path, False)) == [("abc", False), ("abc", False), ("abc", True)]


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize("other_node", ["finishes", "is killed"])
def test_two_nodes_whose_locks_do_not_meet_leave_one_whole_entry(
    tmp_path, monkeypatch, other_node, damaged
):
    monkeypatch.setattr(cache.Cache, "claim", no_lock)
    path = write_jsonl(tmp_path / "a.jsonl", ["abc", "de"])
    kept = Path(os.environ["HELDOUT_CACHE"])
    if damaged:
        read(path)
        next(kept.rglob("tokens.bin")).write_bytes(b"ab")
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
    assert len([entry for entry in (kept / "tokens").iterdir() if entry.is_dir()]) == 1


def test_a_killed_jobs_partial_entry_gives_its_room_back_before_a_new_build(tmp_path):
    path, kept = write_jsonl(tmp_path / "a.jsonl", ["abc"]), Path(os.environ["HELDOUT_CACHE"])
    with patch("shutil.rmtree"), pytest.raises(ZeroDivisionError):
        read(path, progress=lambda size: 1 / 0)
    (partial,) = kept.glob("drafts/*")
    for left in (partial, *partial.iterdir()):
        os.utime(left, (0, 0))
    still_there = []
    read(path, progress=lambda size: still_there.append(partial.exists()))
    assert still_there == [False]


def test_a_job_passes_over_the_files_that_another_has_claimed(tmp_path, monkeypatch):
    monkeypatch.setattr("heldout.data.tokens.tokenising._STEPS_IN_FLIGHT", 2)
    paths = [write_jsonl(tmp_path / f"{k}.jsonl", [str(k)]) for k in range(6)]
    source, theirs = Source(path=paths), []

    def another_job(size):
        theirs.append(help_to_prepare(source, BYTES, label="set"))

    assert help_to_prepare(source, BYTES, label="set", progress=another_job) == (1, 6)
    assert theirs == [(5, 6)]
    assert tokenised(paths) == (list("012345"), 0)


def test_ranks_whose_locks_do_not_meet_begin_at_different_files(tmp_path):
    paths = [write_jsonl(tmp_path / f"{k}.jsonl", ["x" * k]) for k in range(1, 7)]
    sizes = []
    help_to_prepare(Source(path=paths), BYTES, label="set", progress=sizes.append, begin_at=0.5)
    assert sizes == [4, 5, 6, 1, 2, 3]
