"""Opens a data file as text, compressed or not, and numbers and checks its lines."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from ..errors import RecordError
from .compression import open_stream
from .files import DataFile
from .limits import MAX_RECORD_CHARACTERS, too_large

_BLOCK_CHARACTERS = 1 << 16


@contextmanager
def open_text(file: DataFile) -> Iterator[TextIO]:
    with open_stream(file.path, file.compression) as stream:
        # Bad bytes are let through as surrogates here, to be reported with their line.
        yield io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def checked(text: str, line: int) -> str:
    try:
        if not text.isascii():
            text.encode()
        bad = text.find("\0", 0, 4) if line == 1 else -1  # UTF-16 of ASCII is valid UTF-8
    except UnicodeEncodeError as error:
        bad = error.start
    if bad >= 0:
        raise RecordError("not UTF-8 text; save the file as UTF-8", line + text.count("\n", 0, bad))
    return text


def numbered_lines(text: TextIO, number: int = 1) -> Iterator[tuple[int, str]]:
    while line := text.readline(MAX_RECORD_CHARACTERS + 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_long(number)
        yield number, checked(line, number)
        number += 1


def numbered_blocks(text: TextIO, number: int) -> Iterator[tuple[int, str]]:
    """Yields many whole lines at a time, with the number of the first. A long line may be cut."""
    while block := text.read(_BLOCK_CHARACTERS) + text.readline(MAX_RECORD_CHARACTERS + 1):
        yield number, block
        number += block.count("\n")


def too_long(line: int) -> RecordError:
    return too_large(MAX_RECORD_CHARACTERS, "characters", line)
