"""Sets the handlers of signals for the length of a block."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Does nothing outside the main thread, which alone may set handlers."""
    wanted = set(numbers if threading.current_thread() is threading.main_thread() else ())
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # `nohup` asks the process to go on
        wanted.discard(signal.SIGHUP)
    before = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def announcing_hangup() -> AbstractContextManager[None]:
    """Says why SIGHUP ends the process, because the shell that would report it is gone.

    This serves while there is nothing to save. Training and `heldout score` set their own handler.
    """

    def end(number: int, frame: object) -> None:
        with suppress(OSError):  # not `print`, which the signal may have interrupted
            os.write(2, b"Ended by SIGHUP. To outlive its terminal, start it with nohup.\n")
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    return handling([signal.SIGHUP], end)
