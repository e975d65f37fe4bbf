"""The one thread pool. Its helpers are Python threads that spin in native code, then sleep.

Numba's own pools are not used: one kills a forked child, and the other aborts the process when two
threads enter it.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from nnkit.backends.cpu import threads
from nnkit.backends.cpu.kernels import function_of, immortal
from nnkit.backends.cpu.tasks import SEATS, SPACING, calling

_PATIENCE = 50_000  # turns of spinning, about a millisecond: a training loop is back by then


class Pool:
    def __init__(self) -> None:
        self._board = ctypes.addressof(
            immortal((ctypes.c_int64 * (SEATS + threads.MOST * SPACING))())
        )
        self._helpers = 0
        self._sleepers: list[threading.Lock] = []
        self._hiring = threading.Lock()

    def board(self, parts: int) -> int:
        """The board's address, with helpers on their way for steps of up to `parts` parts."""
        if self._helpers < parts - 1:
            self._hire(parts - 1)
        if self._sleepers:
            with suppress(IndexError):  # another caller woke the rest
                for _ in range(len(self._sleepers)):
                    self._sleepers.pop().release()
        return self._board

    def _hire(self, count: int) -> None:
        help_out = function_of(calling("help_out"))
        with self._hiring:
            for seat in range(self._helpers + 1, count + 1):
                threading.Thread(target=self._work, args=(help_out, seat), daemon=True).start()
                self._helpers = seat

    def _work(self, help_out: Callable[..., int], seat: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            if seat < threads.count:
                help_out(self._board, seat, _PATIENCE, 0)
            self._sleepers.append(alarm)
            alarm.acquire()


pool = Pool()
if hasattr(os, "register_at_fork"):  # a child inherits no threads, and starts over
    os.register_at_fork(after_in_child=pool.__init__)  # type: ignore[misc]
