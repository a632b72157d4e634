import json
import os
import time
from pathlib import Path

import pytest

from tests.data.helpers import read, write_jsonl
from tests.runs import save, tiny
from tests.trainer.command import heldout


@pytest.fixture
def cache(tmp_path):
    """Holds a recipe's three files, another file, an entry of an earlier format, and a user's."""
    assert heldout("prepare", save(tiny(tmp_path), tmp_path / "recipe.yaml")) == 0
    read(write_jsonl(tmp_path / "other.jsonl", ["a", "b"]))
    folder = Path(os.environ["HELDOUT_CACHE"])
    for name in ("0" * 32 + "/tokens.bin", "mine/notes.txt"):
        (folder / "tokens" / name).parent.mkdir()
        (folder / "tokens" / name).write_bytes(bytes(5000))
    return folder


def listed(capfd, *arguments):
    capfd.readouterr()
    assert heldout("cache", "--json", *arguments) == 0
    return [json.loads(line) for line in capfd.readouterr().out.splitlines()]


def origins(items):
    return sorted(Path(item["origin"]).name for item in items if item["origin"])


def test_it_lists_each_file_s_entry_and_all_the_room_that_is_taken(cache, tmp_path, capfd):
    items = listed(capfd)
    assert {Path(i["origin"]).stem: i["documents"] for i in items if i["kind"] == "tokens"} == {
        "train": 40,
        "a": 7,
        "b": 3,
        "other": 2,
    }
    sizes = [path.stat().st_size for path in cache.rglob("*") if path.is_file()]
    assert sum(item["size"] for item in items) == sum(sizes) - 5000
    assert heldout("cache") == 0
    out = capfd.readouterr().out
    assert f"{tmp_path}/train.jsonl" in out and "earlier format" in out and f"kB in {cache}" in out


def test_clearing_for_a_recipe_leaves_the_others(cache, tmp_path, capfd):
    gone = listed(capfd, tmp_path / "recipe.yaml", "--clear")
    assert origins(gone) == ["a.jsonl", "b.jsonl", "train.jsonl"]
    assert origins(listed(capfd)) == ["other.jsonl"]


def test_opening_an_entry_counts_as_using_it(cache, tmp_path, capfd):
    for path in cache.rglob("*"):
        os.utime(path, (then := time.time() - 10 * 86400, then))
    read(tmp_path / "other.jsonl")
    assert listed(capfd, "--unused-for", "11") == []
    listed(capfd, "--unused-for", "9", "--clear")
    assert origins(left := listed(capfd)) == ["other.jsonl"] and len(left) == 1


def test_clearing_deletes_nothing_of_the_user_s_and_no_draft_in_the_making(cache, capfd):
    draft = cache / "drafts" / f"{'1' * 32}.{'2' * 32}"
    draft.mkdir()
    (inside := cache / "tokens" / ("0" * 32) / "mine.txt").write_text("mine")
    assert heldout("cache", "--dir", cache, "--clear") == 0
    assert "Deleted" in capfd.readouterr().out
    left = {path for path in cache.rglob("*") if path.is_file()}
    assert left == {inside, cache / "tokens/mine/notes.txt"}
    assert draft.exists() and listed(capfd, "--dir", cache / "absent") == []
