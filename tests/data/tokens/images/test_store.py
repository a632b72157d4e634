import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from heldout.data.config import Source
from heldout.data.errors import DataError
from heldout.data.holdout import hold_out
from heldout.data.leaks import find_leaks
from heldout.data.rows.packing import ValidationRows
from heldout.data.tokens.released import open_as_released
from heldout.data.tokens.tokenizer import load_tokenizer
from tests.data.helpers import chat, corpus_of, read, tokens_of
from tests.images import write_image

pytestmark = pytest.mark.slow


def about(*names, **fields):
    return chat("What?", "This.") | {"images": list(names), **fields}


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate("abcd"):
        write_image(tmp_path / "data" / f"{name}.png", seed, (16, 16))
        os.utime(
            tmp_path / "data" / f"{name}.png", (1, 1)
        )  # old enough for its times to be trusted
    return tmp_path / "data"


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), r"cannot read the image '.*b.png' \(No such file"),
        (lambda path: path.write_bytes(b"<html>"), "image 2 .*not in a known format"),
        (lambda path: path.write_bytes(path.read_bytes()[:99]), "image 2 .* cannot be decoded"),
        (lambda path: write_image(path, 0, (1, 999)), "the model's processor refuses"),
    ],
)
def test_a_missing_or_broken_image_is_an_error_with_its_line(folder, qwen, warm, damage, message):
    records = [about("a.png"), chat("a", "b"), about("a.png", "b.png")]
    options = {"cache_dir": folder / "cache"}
    if warm:
        corpus_of(folder, records, qwen, **options)
    damage(folder / "b.png")
    with pytest.raises(DataError, match=f"^set: .*set.jsonl:3: {message}"):
        corpus_of(folder, records, qwen, **options)


def test_a_warm_cache_is_not_tokenised_again_until_an_image_changes(folder, qwen):
    def opened():
        done = []
        options = {"progress": done.append, "cache_dir": folder / "cache"}
        corpus = corpus_of(folder, [about("a.png")], qwen, **options)
        return corpus, tokens_of(corpus)[0].count(262), bool(done)

    first, *_ = opened()
    assert opened()[1:] == (4, False)
    write_image(folder / "a.png", 0, (32, 32))
    assert [opened()[1:], opened()[1:]] == [(16, True), (16, False)]
    with pytest.raises(DataError, match=r"set.jsonl:1: the image 'a.png' changed during the run"):
        ValidationRows(first, 99)[0]


def test_the_fingerprint_follows_pixels_and_settings_but_not_paths(folder, models, qwen):
    def fingerprints(place, tokenizer=qwen):
        whole = read(place / "set.jsonl", tokenizer, split_by="kind")
        return [corpus.fingerprint for corpus in (whole, *whole.split().values())]

    def changed(now):
        return [a != b for a, b in zip(before, now, strict=True)]

    records = [about("a.png", kind="a"), about("b.png", kind="b"), about(kind="text")]
    corpus_of(folder, records, qwen)
    before = fingerprints(folder)
    moved = shutil.copytree(folder, folder.parent / "moved")
    assert fingerprints(moved) == before
    shutil.copy(moved / "c.png", moved / "b.png")
    assert changed(fingerprints(moved)) == [True, False, True, False]

    model = shutil.copytree(models["qwen3_5"], folder.parent / "model")
    settings = json.loads((model / "preprocessor_config.json").read_text())
    (model / "preprocessor_config.json").write_text(json.dumps(settings | {"image_std": [1] * 3}))
    assert changed(fingerprints(folder, load_tokenizer(str(model)))) == [True, True, True, False]


def test_a_processor_changes_nothing_for_data_without_images(folder, models, qwen):
    model = shutil.copytree(models["qwen3_5"], folder.parent / "model")
    (model / "preprocessor_config.json").unlink()
    plain, corpus = (
        corpus_of(folder, [chat("Is <image> a tag?", "Yes.")], tokenizer)
        for tokenizer in (load_tokenizer(str(model)), qwen)
    )
    assert (corpus.fingerprint, corpus.store.key) == (plain.fingerprint, plain.store.key)
    assert not corpus.has_images


def test_one_question_about_different_images_is_different_documents(folder, qwen):
    train = corpus_of(folder, [about(f"{name}.png") for name in "abc"], qwen)
    shutil.copy(folder / "b.png", folder / "copy.png")
    held = corpus_of(folder, [about("d.png"), about("copy.png")], qwen)
    assert find_leaks([train], {"held": held})["held"].tolist() == [1]
    kept, held = hold_out({"a": train}, {"a": 1}, seed=0)
    assert (len(kept["a"]), len(held["a"]), held["a"].has_images) == (2, 1, True)


def test_an_image_that_changed_does_not_slip_in_when_its_entry_is_built_again(
    folder, qwen, monkeypatch
):
    monkeypatch.setattr("heldout.data.tokens.corpus._WORTH_REMEMBERING", 0)
    first = corpus_of(folder, [about("a.png")], qwen)
    rows, fingerprint = ValidationRows(first, 99), first.fingerprint
    shutil.copy(folder / "b.png", folder / "a.png")
    shutil.rmtree(first.store.shards[0].entry.folder)
    for _ in range(2):
        with pytest.raises(DataError, match="no longer gives the tokens that were prepared"):
            rows[0]
    assert read(folder / "set.jsonl", qwen).fingerprint != fingerprint


def test_an_earlier_run_s_reading_does_not_hide_the_images_from_a_new_one(folder, qwen):
    pq.write_table(pa.Table.from_pylist([about("a.png")]), path := folder / "set.parquet")
    old, _ = open_as_released(Source(path=[path]), qwen, label="set")
    assert not old.has_images and read(path, qwen).has_images
