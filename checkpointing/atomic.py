"""Writing a file so that a crash leaves the old one or the new one, never half of either."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_LONGEST_NAME = 200  # bytes; it leaves room for a suffix within the 255 that file systems allow


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Gives this path to an OSError that names no file, as one from a read or a write does not."""
    try:
        yield
    except OSError as error:
        if error.filename is not None:
            raise
        # Given an errno, OSError makes the matching subclass, such as PermissionError.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def partial_of(path: Path, writer: str = "") -> Path:
    """Returns the hidden name under which `path` is written."""
    name = path.name
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return path.with_name(f".{name}{writer and '.'}{writer}.partial")


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[BinaryIO]:
    """Processes that may write the same path at once must each give their own `writer`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_of(path, writer)
    try:
        with naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()  # A full disk needs the space back.
        if isinstance(error, OSError) and error.filename == str(partial):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
