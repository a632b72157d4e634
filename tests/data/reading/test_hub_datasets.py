import gzip
from pathlib import Path

import huggingface_hub
import pytest

from heldout.data.errors import DataError
from tests.data.helpers import read, texts_of

pytestmark = pytest.mark.slow

SET = "hf://datasets/org/set"
FILES = {
    ".gitattributes": "",
    "README.md": "about",
    "data/train-1.jsonl": '"b"',
    "data/train-0.jsonl": '"a"',
    "data/test-0.jsonl": '"t"',
    "extra/.hidden.jsonl": '"h"',
    "extra/deep/c.jsonl.gz": gzip.compress(b'"c"'),
    "extra/d [1].jsonl": '"d"',
}


@pytest.fixture(autouse=True)
def commit(hub):
    return hub.push("datasets/org/set", FILES)


@pytest.mark.parametrize(
    ("inside", "texts"),
    [
        ("data/test-0.jsonl", ["t"]),
        ("data/train-*.jsonl", ["a", "b"]),
        ("*/t[e]st-?.jsonl", ["t"]),
        ("**/*.gz", ["c"]),
        ("extra", ["d", "c"]),
        ("extra/", ["d", "c"]),
        ("extra/*", ["d", "c"]),
        ("extra/**", ["d", "c"]),
        ("extra/d [1].jsonl", ["d"]),
    ],
)
def test_a_path_chooses_the_files_that_it_would_on_disk(hub, tmp_path, inside, texts):
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    corpus = read(f"{SET}/{inside}")
    assert texts_of(corpus) == texts
    assert corpus.fingerprint == read(f"{tmp_path}/{inside}").fingerprint
    assert len(set(hub.downloads) - {".gitattributes"}) == len(texts)


def test_a_revision_in_the_path_is_a_branch_or_a_commit(hub, commit):
    for branch in ("main", "a/b", "refs/convert/parquet"):
        hub.push("datasets/org/set", {"data/test-0.jsonl": f'"{branch}"'}, branch)
    for at, text in {
        "": "main",
        f"@{commit}": "t",
        "@a%2Fb": "a/b",
        "@refs/convert/parquet": "refs/convert/parquet",
        "@~parquet": "refs/convert/parquet",
    }.items():
        assert texts_of(read(f"{SET}{at}/data/test-*")) == [text]


def test_a_whole_dataset_is_read_unless_it_has_several_splits(hub):
    with pytest.raises(DataError, match="several splits"):
        read(SET)
    assert set(hub.downloads) <= {".gitattributes"}
    hub.push("datasets/org/set", {name: FILES[name] for name in list(FILES)[:4]})
    assert texts_of(read(SET)) == ["a", "b"]


@pytest.mark.parametrize("name", ["narrow", "narrow.bin", "narrow.idx", "narrow.*"])
def test_both_halves_of_a_megatron_corpus_are_downloaded(hub, name):
    pair = (Path(__file__).parents[1] / "tokens/megatron").glob("narrow.*")
    hub.push("datasets/org/set", {f"tokens/{path.name}": path.read_bytes() for path in pair})
    assert texts_of(read(f"{SET}/tokens/{name}")) == ["ab", "cde", "f", "g"]


def test_offline_a_glob_is_read_whole_or_not_at_all(hub):
    first = read(f"{SET}/data/train-*")
    hub.go_offline()
    assert read(f"{SET}/data/train-*").fingerprint == first.fingerprint
    with pytest.raises(DataError, match=r"test-0\.jsonl is not downloaded"):
        read(f"{SET}/data/*")


def test_offline_files_that_another_tool_downloaded_are_read_with_a_warning(hub, caplog):
    huggingface_hub.hf_hub_download("org/set", "data/train-0.jsonl", repo_type="dataset")
    hub.go_offline()
    assert texts_of(read(f"{SET}/data/train-0.jsonl")) == ["a"]
    assert "offline" not in caplog.text
    assert texts_of(read(f"{SET}/data/train-*")) == ["a"]
    assert "only the downloaded files" in caplog.text


def test_with_the_hub_down_what_was_read_before_is_read_again(hub, monkeypatch):
    read(f"{SET}/data/train-*")
    hub.stop()
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client's wait before it tries again
    assert texts_of(read(f"{SET}/data/train-*")) == ["a", "b"]
    with pytest.raises(DataError, match="the Hub cannot be reached"):
        read(f"{SET}/extra")


def test_a_mirror_without_the_api_serves_files_that_are_named(hub):
    hub.is_mirror = True
    assert texts_of(read([f"{SET}/data/train-{k}.jsonl" for k in (1, 0)])) == ["b", "a"]
    with pytest.raises(DataError, match="give each file's whole path"):
        read(f"{SET}/data/train-*")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (f"{SET}/data/tset-0.jsonl", r"no file matches .*did you mean hf://.*/data/test-0\.jsonl"),
        (f"{SET}/nowhere/*.jsonl", "no file matches"),
        (f"{SET}@v9/data", 'has no revision "v9"'),
        (f"{SET}/../other/a.jsonl", "is not a path in a dataset"),
        ("hf://org/set/a.jsonl", "write hf://datasets/ORG/NAME/PATH"),
        ("hf://datasets/org/unknown/a.jsonl", "is not a dataset on the Hub"),
        ("hf://datasets/org/gated/a.jsonl", "is gated"),
    ],
)
def test_a_wrong_path_is_explained(path, cause):
    with pytest.raises(DataError, match=f"^set: .*{cause}"):
        read(path)
