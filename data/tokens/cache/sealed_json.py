"""Small JSON files that begin with a hash of the rest, so that any damage to one is seen."""

import hashlib
import json
from pathlib import Path
from typing import Any

_SEAL = 16


def write_sealed(path: Path, value: object) -> None:
    text = json.dumps(value, separators=(",", ":")).encode()
    path.write_bytes(_seal(path, text) + text)


def read_sealed(path: Path) -> Any:
    """Returns None if the file is missing, damaged or still being written."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    seal, text = content[: _SEAL + 1], content[_SEAL + 1 :]
    return json.loads(text) if seal == _seal(path, text) else None


def _seal(path: Path, text: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + text).hexdigest()[:_SEAL].encode() + b"\n"
