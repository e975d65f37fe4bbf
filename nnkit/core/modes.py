"""What the current thread is doing: recording gradients or not, tracing or not."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import ContextDecorator, ExitStack
from functools import partial
from io import IOBase
from operator import call, setitem
from typing import TYPE_CHECKING, Any, Protocol, Self

from nnkit.interrupts import intercepted

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor
    from nnkit.core.storage import Storage
    from nnkit.core.tape import TapeNode
    from nnkit.core.tracing import Trace
    from nnkit.errors import Error


class Watcher:
    """Sees each operation, step of a backward pass, assignment and module's output."""

    def computed(self, name: str, operands: Sequence[Storage], result: Tensor) -> None:
        pass

    def differentiated(self, node: TapeNode, upstream: Tensor, gradients: Sequence[Tensor]) -> None:
        pass

    def assigning(self, field: Tensor) -> None:
        pass

    def returned(self, caller: Caller, output: object) -> None:
        pass


class Caller(Protocol):
    """A module whose `forward` is running."""

    def _locate(self, error: Error) -> None: ...


class _Modes(threading.local):
    def __init__(self) -> None:
        self.grad_enabled = True
        self.trace: Trace | None = None
        self.watchers: tuple[Watcher, ...] = ()
        self.callers: tuple[Caller, ...] = ()  # outermost first; kept only while there are watchers
        self.on_mean: Callable[[Tensor, Tensor], Tensor] | None = None


modes = _Modes()


class _Scope(ContextDecorator, IOBase):
    """Gives a mode a value. No signal handler can keep it from restoring the old one.

    A handler may raise as any Python function starts, even an `__exit__`. That of `IOBase` is in
    C, and only calls `close`.
    """

    closed = True  # so that it is not closed again when it is freed
    close: Any

    def __init__(self, name: str, value: object) -> None:
        self._name, self._value = name, value

    def _recreate_cm(self) -> Self:  # for each call of a decorated function
        return type(self)(self._name, self._value)

    def __enter__(self) -> None:  # type: ignore[override]
        state = vars(modes)
        self.close = partial(setitem, state, self._name, state[self._name])
        state[self._name] = self._value


class _Tracing(_Scope):
    """A signal handler is no part of what is traced, and may read or save fields."""

    def __enter__(self) -> None:  # type: ignore[override]
        state, handlers = vars(modes), ExitStack()
        handlers.enter_context(intercepted(untraced()(call)))
        restore = partial(setitem, state, self._name, state[self._name])
        endings: list[Callable[[], None]] = [restore, handlers.close]
        self.close = partial(any, map(call, endings))
        state[self._name] = self._value


def set_grad_enabled(enabled: bool) -> _Scope:
    return _Scope("grad_enabled", enabled)


def no_grad() -> _Scope:
    """A scope, or a decorator, in which this thread records no gradients."""
    return set_grad_enabled(False)


def tracing(trace: Trace) -> _Scope:
    return _Tracing("trace", trace)


def untraced() -> _Scope:
    """A scope that runs for real even inside a traced function: for one-time set-up."""
    return within(None)


def within(trace: Trace | None) -> _Scope:
    """A brief return to an enclosing trace."""
    return _Scope("trace", trace)


def watched_by(*watchers: Watcher) -> _Scope:
    return _Scope("watchers", watchers)


def called_from(caller: Caller) -> _Scope:
    return _Scope("callers", (*modes.callers, caller))


def reporting_means(on_mean: Callable[[Tensor, Tensor], Tensor]) -> _Scope:
    """A scope in which a mean over labels gives `on_mean(mean, count)` in its own place."""
    return _Scope("on_mean", on_mean)
