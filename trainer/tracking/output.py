"""Makes stdout and stderr safe to write to, whatever is written and whatever becomes of them.

Names, documents and a model's answers come from files, so they may hold characters that would drive
a terminal. And the reader may leave, or the log's disk fill, while there is work to finish.
"""

import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO, cast

from ..errors import USER_ERRORS, RunError
from .cells import printable

# How tqdm, which shows downloads on stderr, begins a write: back to the line's start, or upwards.
_REDRAW = re.compile(r"\r|(\x1b\[A)+\Z")
_discarding = threading.Lock()


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


class LossyStream:
    """A text stream that drops what cannot be written, and escapes what cannot be encoded.

    Every write is tried, so a log goes on once its disk has room again. The stream under it may be
    a program's own object, such as a tee, with nothing but `write` and `flush`.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.is_terminal = hasattr(stream, "isatty") and stream.isatty()
        self._warning: str | None = None
        self._has_warned = False
        self._failure: OSError | None = None
        self.failures = 0

    @staticmethod
    def of(stream: Any) -> "LossyStream":
        """Returns the `LossyStream` that lies under `stream`, or else a new one over it."""
        while hasattr(stream, "rich_proxied_file"):
            stream = stream.rich_proxied_file
        if stream is None:  # as Python leaves a stream that was closed when the process began
            stream = open(os.devnull, "w")  # noqa: PTH123, SIM115
        return stream if isinstance(stream, LossyStream) else LossyStream(stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        except OSError as error:
            self._discard(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._discard(error)

    def treat_as_log(self, warning: str) -> None:
        """Makes lost lines a matter for one `warning` on stderr, and no longer an error."""
        self._warning, self._has_warned = warning, False

    def raise_if_lost(self) -> None:
        """Raises if a result was lost that somebody still wanted, unlike `head` once it exits."""
        self.flush()
        failure, self._failure = self._failure, None
        reader_left = self.is_terminal or isinstance(failure, ConnectionError)
        if failure and not (reader_left or self._warning):
            raise RunError(f"stdout: {failure.strerror}, so some output is lost; send it elsewhere")

    def _discard(self, error: OSError) -> None:
        self._failure = error
        self.failures += 1
        # Python keeps the unwritten bytes and would fail on them again as it exits. The only way to
        # empty its buffer is to let one flush succeed.
        with _discarding, suppress(OSError, AttributeError):
            number = self._stream.fileno()
            real, nowhere = os.dup(number), os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, number)
            self._stream.flush()
            os.dup2(real, number)
            os.close(real)
            os.close(nowhere)
        if self._warning and not self._has_warned:
            self._has_warned = True
            warning = f"warning: cannot write to stdout ({error.strerror}). {self._warning}"
            print(warning, file=LossyStream.of(sys.stderr), flush=True)


class EscapingStream:
    """A text stream that spells out every control character but the newline."""

    def __init__(self, stream: LossyStream, *, redraws: bool = False) -> None:
        # rich looks for this name, and writes its colours and bars there. `Console` escapes the
        # text that it gives to rich.
        self.rich_proxied_file = stream
        self._redraws = redraws

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)

    def write(self, text: str) -> int:
        kept = redraw.end() if self._redraws and (redraw := _REDRAW.match(text)) else 0
        self.rich_proxied_file.write(text[:kept] + printable_lines(text[kept:]))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))


def guard_output() -> LossyStream:
    """Guards all that this process prints from now on, tracebacks and libraries' warnings too.

    Returns stdout, on which to call `raise_if_lost` once the work is done.
    """
    # If a standard descriptor is closed, a file would get its number, and with it what C++ prints.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    os.environ["PYTHON_COLORS"] = "0"  # or a traceback's colours would be spelled out
    stdout = LossyStream.of(sys.stdout)
    sys.stdout = cast(TextIO, EscapingStream(stdout))
    sys.stderr = cast(TextIO, EscapingStream(LossyStream.of(sys.stderr), redraws=True))
    return stdout


@contextmanager
def printable_errors() -> Iterator[None]:
    """Escapes the message of a user's error, for a Python caller whose streams are its own."""
    try:
        yield
    except USER_ERRORS as error:
        cause: BaseException | None = error
        seen = set()
        while cause is not None and id(cause) not in seen:  # a traceback shows the causes too
            seen.add(id(cause))
            cause.args = tuple(printable_lines(a) if isinstance(a, str) else a for a in cause.args)
            cause = cause.__cause__ or cause.__context__
        raise
