"""What the current thread is doing: recording gradients or not, tracing or not."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import call
from typing import TYPE_CHECKING, Protocol

from nnkit.interrupts import intercepted

if TYPE_CHECKING:
    from contextlib import _GeneratorContextManager

    from nnkit.autograd.base import Storage
    from nnkit.autograd.records import Record
    from nnkit.autograd.tensor import Tensor
    from nnkit.autograd.tracing import Trace
    from nnkit.errors import Error

    _Scope = _GeneratorContextManager[None]


class Watcher:
    """Sees each operation, step of a backward pass and module's output."""

    def computed(self, name: str, operands: Sequence[Storage], result: Tensor) -> None:
        pass

    def pulled(self, record: Record, upstream: Tensor, gradients: Sequence[Tensor]) -> None:
        pass

    def returned(self, caller: Caller, output: object) -> None:
        pass


class Caller(Protocol):
    """A module whose `forward` is running."""

    def _locate(self, error: Error) -> None: ...


class _Modes(threading.local):
    def __init__(self) -> None:
        self.recording = True
        self.trace: Trace | None = None
        self.watchers: tuple[Watcher, ...] = ()
        self.callers: tuple[Caller, ...] = ()  # outermost first; kept only while there are watchers


modes = _Modes()


@contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    previous = getattr(modes, name)
    try:
        setattr(modes, name, value)
        yield
    finally:
        setattr(modes, name, previous)


def recording(enabled: bool) -> _Scope:
    return _setting("recording", enabled)


def no_grad() -> _Scope:
    """A scope, or a decorator, in which this thread records no gradients."""
    return recording(False)


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    """A signal handler is no part of what is traced, and may read or save fields."""
    with intercepted(untraced()(call)), _setting("trace", trace):
        yield


def untraced() -> _Scope:
    """A scope that runs for real even inside a traced function: for one-time set-up."""
    return _setting("trace", None)


def watched_by(*watchers: Watcher) -> _Scope:
    return _setting("watchers", watchers)


def called_from(caller: Caller) -> _Scope:
    return _setting("callers", (*modes.callers, caller))
