"""A stand-in for the Hugging Face Hub, on loopback, that refuses as the repository's name says."""

import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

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
