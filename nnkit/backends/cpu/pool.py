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
from nnkit.backends.cpu.tasks import SEAT_WORDS, calling

_PATIENCE = 50_000  # turns of spinning, about a millisecond: a training loop is back by then


class Pool:
    """`board` is the address of the seats through which tasks are handed out."""

    def __init__(self) -> None:
        self._seats = immortal((ctypes.c_int64 * (threads.MOST * SEAT_WORDS))())
        self.board = ctypes.addressof(self._seats)
        self.start_over()

    def start_over(self) -> None:
        ctypes.memset(self._seats, 0, ctypes.sizeof(self._seats))
        self._helpers = 0
        self._sleepers: list[threading.Lock] = []
        self._hiring = threading.Lock()

    def summon(self, parts: int) -> None:
        """Sends for enough helpers to share steps of `parts` parts. It does not wait for them."""
        if self._helpers < parts - 1:
            self._hire(parts - 1)
        if self._sleepers:
            with suppress(IndexError):  # another caller woke the rest
                for _ in range(len(self._sleepers)):
                    self._sleepers.pop().release()

    def _hire(self, count: int) -> None:
        help_out = function_of(calling("help_out"), *[ctypes.c_int64] * 3)
        with self._hiring:
            for seat in range(self._helpers + 1, count + 1):
                threading.Thread(target=self._work, args=(help_out, seat), daemon=True).start()
                self._helpers = seat

    def _work(self, help_out: Callable[..., int], seat: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            if seat < threads.count:
                help_out(self.board, seat, _PATIENCE)
            self._sleepers.append(alarm)
            alarm.acquire()


pool = Pool()
if hasattr(os, "register_at_fork"):  # a child inherits no threads, and starts over
    os.register_at_fork(after_in_child=pool.start_over)
