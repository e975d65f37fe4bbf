"""Holds Ctrl-C and SIGTERM back until a run has been saved."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Lists the signals that arrive, and raises the first again when the scope ends.

    A second Ctrl-C does not wait. Only the main thread gets signals, and ignored ones stay so.
    """
    caught: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    chosen = [x for x in SIGNALS if is_main and signal.getsignal(x) not in (signal.SIG_IGN, None)]
    handlers = {number: signal.signal(number, note) for number in chosen}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if caught:
        sys.stdout.flush()  # SIGTERM would not
        signal.raise_signal(caught[0])
