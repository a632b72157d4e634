import json

import pytest

from heldout.data.config import Source
from heldout.data.errors import DataError
from heldout.data.reading.hub import fetch
from heldout.data.reading.revisions import Revisions
from tests.data.helpers import read, texts_of

pytestmark = pytest.mark.slow


def texts(revisions, path):
    return texts_of(read(revisions.source(Source(path=path)).path))


def test_a_resume_reads_the_same_files_after_the_branches_move(hub):
    glob = "hf://datasets/org/set/data/*.txt"
    model = hub.push("org/model", {"config.json": "old", "weights": "old"})
    data = hub.push("datasets/org/set", {"data/a.txt": "old"})
    start = Revisions()
    assert start.model("org/model") == f"org/model@{model}"
    assert start.source(Source(path=glob)).path == (f"hf://datasets/org/set@{data}/data/*.txt",)
    assert start.commits == {"org/model@main": model, "hf://datasets/org/set@main": data}

    hub.push("org/model", {"config.json": "new", "weights": "new"})
    hub.push("datasets/org/set", {"data/a.txt": "new", "data/b.txt": "more"})
    assert texts(Revisions(), glob) == ["new", "more"]
    assert fetch(Revisions().model("org/model"), "weights").read_text() == "new"

    resumed = Revisions(json.loads(json.dumps(start.commits)))
    assert texts(resumed, glob) == ["old"]
    assert fetch(resumed.model("org/model"), "weights").read_text() == "old"
    assert resumed.commits == start.commits


def test_a_resume_with_everything_downloaded_asks_the_hub_nothing(hub):
    hub.push("org/model", {"config.json": "{}"})
    hub.push("datasets/org/set", {"data/a.txt": "a"})

    def start(revisions):
        assert fetch(revisions.model("org/model"), "generation_config.json") is None
        assert texts(revisions, "hf://datasets/org/set/data") == ["a"]
        return revisions.commits

    commits = start(Revisions())
    hub.requests.clear()
    start(Revisions(commits))
    assert hub.requests == []


@pytest.mark.parametrize("is_mirror", [False, True])
def test_offline_a_branch_is_the_commit_that_it_was_last_seen_at(hub, is_mirror):
    hub.is_mirror = is_mirror
    commit = hub.push("org/tokenizer", {"tokenizer.json": "{}"}, "v1")
    hub.push("datasets/org/set", {"data/a.txt": "a"})
    for _ in ("online", "offline"):
        revisions = Revisions()
        assert revisions.model("org/tokenizer", "v1") == f"org/tokenizer@{commit}"
        assert fetch(revisions.model("org/tokenizer@v1"), "config.json") is None
        assert texts(revisions, "hf://datasets/org/set/data/a.txt") == ["a"]
        hub.go_offline()


def test_local_names_and_commits_are_left_alone(hub, tmp_path):
    revisions, source = Revisions(), Source(path="a.jsonl", text_field="body")
    for name in ("bytes", str(tmp_path), "tokenizer.json", "./missing", f"org/model@{'a' * 40}"):
        assert revisions.model(name) == name
    assert revisions.source(source) == source
    assert (revisions.commits, hub.requests) == ({}, [])


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        (".", "v1", "is local; remove it"),
        ("org/model@v1", "v2", "names another"),
        ("org/model", "v9", 'has no revision "v9"'),
        ("org/mirrored", None, "no config.json or tokenizer.json"),
    ],
)
def test_a_wrong_revision_is_explained(hub, name, revision, cause):
    hub.push("org/model", {"config.json": "{}"})
    with pytest.raises(DataError, match=cause):
        Revisions().model(name, revision)
