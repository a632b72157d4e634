"""A stand-in for the Hugging Face Hub on loopback, which the real client talks to.

It serves what a test pushes. Any other repository is refused as its name says.
"""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

REFUSALS = {
    "gated": (403, "GatedRepo"),
    "partial": (404, "EntryNotFound"),
    "mirrored": (404, None),
    "refused": (403, None),
}
FILE = re.compile(r"/(?P<repo>(datasets/)?[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
TREE = re.compile(r"/api/(?P<repo>datasets/[^/]+/[^/]+)/tree/(?P<revision>[^/]+)/?(?P<path>.*)")


class Hub(ThreadingHTTPServer):
    def __init__(self, monkeypatch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.monkeypatch = monkeypatch
        self.commits = {}  # the files of each commit
        self.revisions = {}  # for each repository, the commit of each branch and commit
        self.requests = []
        self.downloads = []
        self.is_mirror = False  # A mirror serves only files, and its errors name no cause.

    def push(self, repo: str, files: dict[str, str | bytes], branch: str = "main") -> str:
        """Moves a branch of `ORG/NAME` or `datasets/ORG/NAME` to a commit of just these files."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {
            path: content.encode() if isinstance(content, str) else content
            for path, content in files.items()
        }
        self.revisions.setdefault(repo, {}).update({branch: commit, commit: commit})
        return commit

    def go_offline(self) -> None:
        self.set("HF_HUB_OFFLINE", True)
        huggingface_hub.close_session()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def set(self, name: str, value: object) -> None:
        """Sets one of the client's variables, for this process and those that it starts."""
        self.monkeypatch.setenv(name, str(value))
        self.monkeypatch.setattr(constants, name.replace("HF_ENDPOINT", "ENDPOINT"), value)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path).path
        hub.requests.append(url)
        match = FILE.fullmatch(url) or (None if hub.is_mirror else TREE.fullmatch(url))
        if not match:
            return self.refuse(404, None)
        repo, revision, path = map(unquote, match.group("repo", "revision", "path"))
        if repo not in hub.revisions:
            return self.refuse(*REFUSALS.get(repo.split("/")[-1], (404, "RepoNotFound")))
        if not (commit := hub.revisions[repo].get(revision)):
            return self.refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        if match.re is TREE:
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": commit}
                for name, content in files.items()
                if not path or name.startswith(f"{path}/")
            ]
            body = json.dumps(entries).encode() if entries else None
        else:
            body = files.get(path)
            if body is not None and self.command == "GET":
                hub.downloads.append(path)
        if body is None:
            return self.refuse(404, "EntryNotFound", commit)
        self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def refuse(self, status, code, commit=None):
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit}
        self.answer(status, {} if self.server.is_mirror else headers, b"")

    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        """Keep the test output clean."""


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    server, home = Hub(monkeypatch), tmp_path_factory.mktemp("huggingface")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    server.set("HF_ENDPOINT", endpoint)
    server.set("HF_HUB_CACHE", str(home / "hub"))
    server.set("HF_ASSETS_CACHE", str(home / "assets"))
    server.set("HF_HUB_OFFLINE", False)
    server.set("HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    yield server
    server.stop()
    huggingface_hub.close_session()
