"""How many threads kernels may use."""

import os

from nnkit.errors import ArgumentError

MOST = 256


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


count = min(_allowed_cores(), MOST)


def set_num_threads(threads: int) -> None:
    """Sets how many threads compiled functions use. The default is every core the process has."""
    global count
    if type(threads) is not int or not 1 <= threads <= MOST:
        raise ArgumentError(f"expected from 1 to {MOST} threads, got {threads!r}")
    count = threads


def get_num_threads() -> int:
    """How many threads a kernel may use."""
    return count
