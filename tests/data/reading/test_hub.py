import pytest

from heldout.data.errors import DataError
from heldout.data.reading.hub import fetch, split_revision


def test_a_folder_gives_its_file_or_none(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert fetch(str(tmp_path), "config.json") == tmp_path / "config.json"
    assert fetch(str(tmp_path), "other.json") is None
    with pytest.raises(DataError, match="is a file; give the folder"):
        fetch(str(tmp_path / "config.json"), "config.json")


@pytest.mark.slow
@pytest.mark.parametrize("repo", ["partial", "mirrored"])
def test_a_file_that_the_repository_lacks_is_none(hub, repo):
    assert fetch(f"org/{repo}", "config.json") is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repo", "cause"),
    [("gated", "is gated"), ("unknown", "not a folder .* or a repository"), ("refused", "403")],
)
def test_a_refusal_is_explained(hub, repo, cause):
    with pytest.raises(DataError, match=cause):
        fetch(f"org/{repo}", "config.json")


@pytest.mark.slow
def test_offline_a_repository_never_downloaded_is_explained(hub):
    hub.go_offline()
    with pytest.raises(DataError, match="cannot be reached"):
        fetch("org/partial", "config.json")


@pytest.mark.slow
def test_a_revision_is_a_branch_or_a_commit(hub):
    old = hub.push("org/model", {"config.json": "old"})
    hub.push("org/model", {"config.json": "new"})
    hub.push("org/model", {"config.json": "proposed"}, "refs/pr/1")
    for at, content in [("", "new"), (f"@{old}", "old"), ("@refs/pr/1", "proposed")]:
        assert fetch(f"org/model{at}", "config.json").read_text() == content
    with pytest.raises(DataError, match='has no revision "v9"'):
        fetch("org/model@v9", "config.json")


def test_a_local_name_has_no_revision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model@step-5").mkdir()
    assert split_revision("org/model@v1") == ("org/model", "v1")
    for name in ("org/model", "model@step-5", "/runs/a/model@v1"):
        assert split_revision(name) == (name, None)
