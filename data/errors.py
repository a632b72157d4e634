"""The errors and warnings about a user's data."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class DataError(Exception):
    """A problem with the user's data. The message says what, where and what to do."""


def how_to_install(extra: str) -> str:
    """Returns the end of an error message about a missing extra.

    heldout is not on PyPI, so the command works only in the environment that already has it. It
    names this interpreter, because the `pip` on the PATH may belong to another.
    """
    return f"install it with `{shlex.quote(sys.executable)} -m pip install 'heldout[{extra}]'`"


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Starts an error from a source's files with `label`, the source's key in the recipe."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{label}: {str(error).removeprefix(f'{label}: ')}") from None
    except OSError as error:
        raise DataError(f"{label}: cannot read {error.filename} ({error.strerror})") from None


class RecordError(Exception):
    """A problem with one record. The code that catches it adds the file and line to the message."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class Notice(NamedTuple):
    """Something to warn of in one document. A source gives one counted warning for each `what`."""

    what: str
    advice: str
