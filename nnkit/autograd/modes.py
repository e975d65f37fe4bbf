"""What the current thread is doing: recording gradients or not, tracing or not."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnkit.autograd.tracing import Trace


class _Modes(threading.local):
    recording: bool = True
    trace: Trace | None = None


modes = _Modes()


@contextmanager
def recording(enabled: bool) -> Iterator[None]:
    previous, modes.recording = modes.recording, enabled
    try:
        yield
    finally:
        modes.recording = previous


@contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    previous, modes.trace = modes.trace, trace
    try:
        yield
    finally:
        modes.trace = previous


def untraced() -> AbstractContextManager[None]:
    """A scope that runs for real even inside a traced function: for one-time set-up."""
    return tracing(None)


@contextmanager
def no_grad() -> Iterator[None]:
    """A scope, or a decorator, in which this thread records no gradients."""
    with recording(False):
        yield
