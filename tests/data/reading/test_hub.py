import huggingface_hub
import pytest

from heldout.data.errors import DataError
from heldout.data.reading.hub import fetch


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
def test_offline_a_repository_never_downloaded_is_explained(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    huggingface_hub.close_session()
    with pytest.raises(DataError, match="cannot be reached"):
        fetch("org/partial", "config.json")
