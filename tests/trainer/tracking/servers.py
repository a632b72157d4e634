"""Real dashboard servers on loopback."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException

from tests.trainer.tracking.records import eventually


def free_port():
    """A port below those that the system hands out, so no rank takes it while a server starts."""
    while True:
        port = 10_000 + secrets.randbelow(20_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def get(url, **query):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}?{urllib.parse.urlencode(query)}", timeout=30) as response:
        return json.load(response)


@contextmanager
def serving(port, *arguments, **options):
    command = [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(command, start_new_session=True, **options)

    def answering():
        assert process.poll() is None, "the server exited"
        # An open port is not enough: it can open before the server is ready.
        with (
            suppress(OSError, HTTPException),
            closing(HTTPConnection("127.0.0.1", port, 5)) as http,
        ):
            http.request("GET", "/")
            return http.getresponse().status == 200

    try:
        eventually(answering)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
