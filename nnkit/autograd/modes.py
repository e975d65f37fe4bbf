"""What the current thread is doing: recording gradients or not, tracing or not."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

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
        self.on_mean: Callable[[Tensor, Tensor], Tensor] | None = None


modes = _Modes()


@contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    previous = getattr(modes, name)
    setattr(modes, name, value)
    try:
        yield
    finally:
        setattr(modes, name, previous)


def recording(enabled: bool) -> _Scope:
    return _setting("recording", enabled)


def no_grad() -> _Scope:
    """A scope, or a decorator, in which this thread records no gradients."""
    return recording(False)


def tracing(trace: Trace | None) -> _Scope:
    return _setting("trace", trace)


def untraced() -> _Scope:
    """A scope that runs for real even inside a traced function: for one-time set-up."""
    return tracing(None)


def watched_by(*watchers: Watcher) -> _Scope:
    return _setting("watchers", watchers)


def called_from(caller: Caller) -> _Scope:
    return _setting("callers", (*modes.callers, caller))


def reporting_means(on_mean: Callable[[Tensor, Tensor], Tensor]) -> _Scope:
    """A scope in which a mean over labels gives `on_mean(mean, count)` in its own place."""
    return _setting("on_mean", on_mean)
