import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from heldout.data.errors import DataError
from heldout.data.hub import fetch

ANSWERS = {
    "gated": (403, "GatedRepo"),
    "unknown": (404, "RepoNotFound"),
    "partial": (404, "EntryNotFound"),
    "mirrored": (404, None),
    "refused": (403, None),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = ANSWERS[self.path.split("/")[2]]
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *_):
        """Keep the test output clean."""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    local = partial(
        huggingface_hub.hf_hub_download,
        endpoint=f"http://127.0.0.1:{server.server_port}",
        cache_dir=tmp_path,
        token=False,
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", local)
    yield
    server.shutdown()
    server.server_close()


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
