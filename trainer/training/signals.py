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


def announcing_fatal_signals() -> AbstractContextManager[None]:
    """Says which signal ends the process, as a scheduler's log or a closed terminal would not.

    This serves while there is nothing to save. Training and `heldout score` set their own handler.
    """

    def end(number: int, frame: object) -> None:
        advice = "It was not training, so there was nothing to save."
        if number == signal.SIGHUP:
            advice = "To outlive its terminal, start it with nohup."
        with suppress(OSError):  # not `print`, which the signal may have interrupted
            os.write(2, f"Ended by {signal.Signals(number).name}. {advice}\n".encode())
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    # torchrun ends the other ranks with SIGTERM when one fails, and reports that itself. A handler
    # would only delay it, since Python runs none while a rank waits in a collective.
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    return handling([signal.SIGHUP, *([signal.SIGTERM, signal.SIGUSR1] if is_alone else [])], end)
