"""The one thread pool. Its workers are Python threads that spin in native code, then sleep.

Numba's own pools are not used: one kills a forked child, and the other aborts the process when two
threads enter it.
"""

import ctypes
import os
import threading

import numpy as np

from nnkit.backends import threads
from nnkit.backends.cpu.runtime.loader import function_of, immortal
from nnkit.backends.cpu.tasks import ACQUIRE, LOCK, MAILBOX_WORDS, RELEASE, RunArgs, calling
from nnkit.graph.primitives import Array
from nnkit.interrupts import atomic

_SPIN_COUNT = 50_000  # about a millisecond: a training loop is back by then


class Pool:
    """A worker sleeps on a lock of CPython's C API, so it wakes while a plan holds the GIL."""

    def __init__(self) -> None:
        self._mailboxes = immortal((ctypes.c_int64 * (threads.MOST * MAILBOX_WORDS))())
        self._address = ctypes.addressof(self._mailboxes)
        self.start_over()

    def start_over(self) -> None:
        ctypes.memset(self._mailboxes, 0, ctypes.sizeof(self._mailboxes))
        self._mailboxes[ACQUIRE] = _address_of("acquire")
        self._mailboxes[RELEASE] = _address_of("release")
        self.size = 1  # with the caller

    def run_args(self, start: int, end: int, parts: int) -> Array:
        return np.array(RunArgs(start, end, self._address if parts > 1 else 0), np.int64)

    def grow(self, size: int) -> None:
        worker_loop = function_of(calling("worker_loop"), *[ctypes.c_int64] * 3)
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(_address_of("allocate"))
        with atomic():
            for slot in range(self.size, size):
                self._mailboxes[slot * MAILBOX_WORDS + LOCK] = new_lock()
                job = self._address, slot, _SPIN_COUNT
                threading.Thread(target=worker_loop, args=job, daemon=True).start()
                self.size = slot + 1


def _address_of(verb: str) -> int:
    return ctypes.cast(ctypes.pythonapi[f"PyThread_{verb}_lock"], ctypes.c_void_p).value or 0


pool = Pool()
if hasattr(os, "register_at_fork"):  # a child inherits no threads, and starts over
    os.register_at_fork(after_in_child=pool.start_over)
