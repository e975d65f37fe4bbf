"""Critical sections, and locks that a forked child finds free."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nnkit.interrupts import uninterrupted

_critical = threading.RLock()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


@contextmanager
def atomic() -> Iterator[None]:
    """A critical section: no signal handler, `fork` or other such section falls within it.

    There is one lock, so no order of locking can be wrong. Deferred handlers run once it is free.
    """
    if _critical._is_owned():  # type: ignore[attr-defined]
        yield
        return
    with uninterrupted(), _critical:
        yield


def fork_safe_lock() -> threading.Lock:
    lock = threading.Lock()
    _locks.add(lock)
    return lock


def _free_all() -> None:
    _critical._at_fork_reinit()  # type: ignore[attr-defined]
    for lock in _locks:
        if lock.locked():
            lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_critical.acquire, after_in_parent=_critical.release, after_in_child=_free_all
    )
