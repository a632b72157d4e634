"""No token that differs from what was prepared is ever given out."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from heldout.data.errors import DataError
from heldout.data.holdout import hold_out
from heldout.data.rows import buckets
from heldout.data.rows.blend import TrainingRows
from heldout.data.tokens import corpus as corpus_module
from heldout.data.tokens.cache import folder as cache
from heldout.data.tokens.cache.checked_file import CheckedFile
from heldout.data.tokens.cache.entry import CacheEntry
from tests.data.helpers import EOS, TEMPLATE, chat, corpus_of, read, texts_of, write_jsonl
from tests.data.tokens.test_token_files import MEGATRON
from tests.disks import disk, read_only  # noqa: F401
from tests.fuzz.mutations import flip_bit
from tests.runs import texts

pytestmark = pytest.mark.slow

WORDS = texts(150)
DAMAGE = {
    "one bit": flip_bit,
    "half zeroed": lambda rng, data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "all zeroed": lambda rng, data: bytes(len(data)),
    "cut short": lambda rng, data: data[: len(data) // 2],
    "rotated": lambda rng, data: data[256:] + data[:256],
    "deleted": None,
}


def cached_files():
    return sorted(p for p in Path(os.environ["HELDOUT_CACHE"]).rglob("*") if p.is_file())


def damage(path, kind, seed=0):
    if DAMAGE[kind]:
        path.write_bytes(DAMAGE[kind](random.Random(seed), path.read_bytes()))
    else:
        path.unlink()


def token_file(path, words=WORDS):
    np.array([i for text in words for i in (*text.encode(), EOS)], "uint16").tofile(path)
    os.utime(path, (1000, 1000))
    return path


@pytest.fixture(params=["chat", "tokens"])
def source(request, tmp_path, monkeypatch):
    """Opens a source that has every kind of note in the cache, as a large one would."""
    monkeypatch.setattr(buckets, "BUCKET_DOCUMENTS", 64)
    monkeypatch.setattr(corpus_module, "CHUNK", 64)
    monkeypatch.setattr(corpus_module, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(cache, "_WORTH_REMEMBERING", 0)
    if request.param == "tokens":
        path, options = token_file(tmp_path / "a.bin"), {"dtype": "uint16"}
    else:
        path = write_jsonl(tmp_path / "a.jsonl", [chat(text, text[::-1]) for text in WORDS])
        options = {"chat_template": TEMPLATE}
        os.utime(path, (1000, 1000))
    return lambda: read(path, **options)


def everything(corpus):
    kept = hold_out({"a": corpus}, {"a": 5}, seed=0)[0]["a"]
    rows = TrainingRows({"a": kept}, {}, seq_len=256, seed=0, mask_documents=True)
    epoch = range(round(1 / rows.epochs(1)["a"]))
    return kept.fingerprint, [[array.tolist() for array in rows[i][:5]] for i in epoch]


@pytest.mark.parametrize("in_mid_run", [False, True])
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_to_any_file_of_the_cache_changes_nothing(source, kind, in_mid_run):
    expected = everything(source())
    files = [path for path in cached_files() if path.stat().st_size]
    assert len(files) >= 8
    for seed, path in enumerate(files):
        corpus = source() if in_mid_run else None
        if path.exists():  # a note that nothing needed is not written again
            damage(path, kind, seed)
        assert everything(corpus or source()) == expected, path


def test_every_single_bit_of_a_small_entry_matters_or_is_harmless(tmp_path):
    corpus_of(tmp_path, ["ab", "c"])
    for path in cached_files():
        whole = path.read_bytes()
        for at in range(0, len(whole), 1 if len(whole) < 50 else 7):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
            corpus = corpus_of(tmp_path, ["ab", "c"])
            assert (texts_of(corpus), corpus.utf8_bytes.tolist()) == (["ab", "c"], [2, 1])
            assert path.read_bytes() == whole


def test_only_the_damaged_entry_is_built_again_and_a_warning_names_it(tmp_path, caplog):
    paths = [write_jsonl(tmp_path / f"{k}.jsonl", [text]) for k, text in enumerate(["abc", "de"])]
    sizes = []
    ours, theirs = read(paths, progress=sizes.append), read(paths, progress=sizes.append)
    tokens = Path(ours.store.shards[1].entry.folder, "tokens.bin")
    damage(tokens, "one bit")
    assert texts_of(ours) == texts_of(theirs) == ["abc", "de"]
    assert sizes == [3, 2, 2]
    (warning,) = caplog.messages
    assert str(tokens) in warning and f"{paths[1]} is being prepared again" in warning


def test_a_cleared_cache_gives_three_warnings_and_blames_no_token_file(tmp_path, caplog):
    paths = [token_file(tmp_path / f"{k}.bin", [str(k)]) for k in range(9)]
    corpus = read(paths, dtype="uint16")
    shutil.rmtree(folder := os.environ["HELDOUT_CACHE"])
    assert texts_of(corpus) == list("012345678")
    assert [f"cleared (in {folder}" in message for message in caplog.messages] == [True] * 3
    assert caplog.messages[-1].endswith("with no warning")


def test_one_entry_cannot_pass_for_another(tmp_path):
    ours, other = (read(write_jsonl(tmp_path / f"{t}.jsonl", [t])) for t in ("abc", "xyz"))
    folders = [corpus.store.shards[0].entry.folder for corpus in (other, ours)]
    shutil.copytree(*folders, dirs_exist_ok=True)
    assert texts_of(ours) == texts_of(read(tmp_path / "abc.jsonl")) == ["abc"]


def test_a_run_outlives_a_cleared_cache_and_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus = read(write_jsonl(Path("a.jsonl"), WORDS))
    monkeypatch.chdir("/")
    shutil.rmtree(os.environ["HELDOUT_CACHE"])
    assert texts_of(corpus) == WORDS


def test_an_edited_text_is_not_tokenised_in_place_of_the_one_that_the_run_began_on(tmp_path):
    corpus = corpus_of(tmp_path, ["abc"])
    write_jsonl(tmp_path / "set.jsonl", ["xyz"])
    assert texts_of(corpus) == ["abc"]
    damage(next(path for path in cached_files() if path.name == "tokens.bin"), "one bit")
    with pytest.raises(DataError, match=r"^set: \S+set\.jsonl has changed since it was prepared"):
        texts_of(corpus)
    write_jsonl(tmp_path / "set.jsonl", ["abc"])
    assert texts_of(corpus) == ["abc"]


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("name", ["a.bin", "narrow.bin"])
def test_a_token_file_that_changes_is_an_error_that_names_it(tmp_path, name, kind):
    for path in MEGATRON.glob("narrow.*"):
        shutil.copy(path, tmp_path)
    token_file(tmp_path / "a.bin")
    path = tmp_path / name
    corpus, whole = read(path, **{"dtype": "uint16"} if name == "a.bin" else {}), path.read_bytes()
    expected = texts_of(corpus)
    damage(path, "one bit" if kind == "rotated" and name != "a.bin" else kind)
    with pytest.raises(DataError, match=f"^set: .*{path}"):
        texts_of(corpus)
    path.write_bytes(whole)
    assert texts_of(corpus) == expected


def test_a_token_file_that_rots_under_the_same_timestamps_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_WORTH_REMEMBERING", 0)
    path = token_file(tmp_path / "a.bin")
    state = cache.stamp(path)
    read(path, dtype="uint16")
    damage(path, "one bit")
    monkeypatch.setattr(cache, "stamp", lambda path: state)
    with pytest.raises(DataError, match=r"a\.bin has changed since it was prepared"):
        texts_of(read(path, dtype="uint16"))


def test_a_token_file_that_changes_as_its_checksums_are_taken_is_refused(tmp_path, monkeypatch):
    path, seal = token_file(tmp_path / "a.bin"), CacheEntry.seal
    monkeypatch.setattr(CacheEntry, "seal", lambda entry: (damage(path, "one bit"), seal(entry)))
    with pytest.raises(DataError, match=r"a\.bin changed while it was read"):
        read(path, dtype="uint16")


def test_an_entry_that_a_long_run_reads_counts_as_used(tmp_path, monkeypatch):
    corpus = corpus_of(tmp_path, ["abc"])
    (summary,) = (path for path in cached_files() if path.name == "summary")
    os.utime(summary, (0, 0))
    monkeypatch.setattr("heldout.data.tokens.shards.USE_RESOLUTION_SECONDS", -1)
    assert texts_of(corpus) == ["abc"] and summary.stat().st_mtime > 0


def test_a_later_start_checks_only_what_it_reads(source, monkeypatch):
    everything(source())
    monkeypatch.delattr(cache, "hash_file")
    checked, check = [], CheckedFile._checksums_of

    def counted(file, pages, first):
        checked.append(len(pages) * (file.path.endswith(("tokens.bin", "a.bin"))))
        return check(file, pages, first)

    monkeypatch.setattr(CheckedFile, "_checksums_of", counted)
    kept = hold_out({"a": source()}, {"a": 5}, seed=0)[0]["a"]
    rows = TrainingRows({"a": kept}, {}, seq_len=256, seed=0, mask_documents=True)
    assert kept.fingerprint and sum(checked) == 0
    assert rows[0] and sum(checked) > 0


def _texts(path, cache_dir):
    return texts_of(read(path, cache_dir=cache_dir))


def test_a_full_cache_is_named_and_leaves_no_draft(tmp_path, disk):  # noqa: F811
    arguments = _texts, write_jsonl(tmp_path / "a.jsonl", WORDS), disk.path / "cache"
    for room in range(5):
        disk.fill(leave=4096 * room)
        (outcome,) = disk.try_ranks(1, *arguments)
        assert f"token cache in {disk.path}/cache (No space left" in str(outcome.error)
        assert not list(disk.seen(disk.path).rglob("*.bin"))
    disk.free()
    assert disk.run_ranks(1, *arguments) == [WORDS]


def test_a_read_only_cache_serves_until_it_must_be_written(tmp_path, disk):  # noqa: F811
    path, folder = write_jsonl(tmp_path / "a.jsonl", WORDS), tmp_path / "cache"
    _texts(path, folder)
    with read_only(folder):
        assert disk.run_ranks(1, _texts, path, folder) == [WORDS]
    damage(next(folder.rglob("tokens.bin")), "one bit")
    with read_only(folder):
        (outcome,) = disk.try_ranks(1, _texts, path, folder)
    assert f"cannot write the token cache in {folder} (Permission denied)" in str(outcome.error)
