"""`recompute`: gradient checkpointing. It drops intermediate values, and makes them again.

It replays the recorded operations and never the Python. So a dropout mask is the same, and a field
is assigned once, whatever has changed in between.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper, wraps
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

from nnkit.autograd.tensor import Tensor
from nnkit.core.dispatch import replay
from nnkit.core.modes import Watcher, modes, set_grad_enabled, watched_by
from nnkit.core.storage import Storage
from nnkit.core.tape import TapeNode
from nnkit.graph import primitives

P = ParamSpec("P")
R = TypeVar("R")


def recompute(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, keeping only its inputs until the backward pass needs the rest."""
    if not isinstance(function, FunctionType):  # a copy of the model follows a partial to its part
        return update_wrapper(partial(_run, function), function, updated=())

    @wraps(function, updated=())  # a function, since it may become a method
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        result: R = _run(function, *args, **kwargs)
        return result

    return wrapper


def _run(function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    if not modes.grad_enabled or any(isinstance(x, _Segment) for x in modes.watchers):
        return function(*args, **kwargs)
    segment = _Segment()
    with watched_by(*modes.watchers, segment):
        result = function(*args, **kwargs)
    segment.forget()
    return result


class _Segment(Watcher):
    def __init__(self) -> None:
        # Each tape node's operands: storage, or the earlier node that makes it. The nodes hold this
        # segment, so it holds them weakly.
        self._steps: weakref.WeakKeyDictionary[TapeNode, list[Storage]] = (
            weakref.WeakKeyDictionary()
        )

    def computed(self, name: str, operands: Sequence[Storage], result: Tensor) -> None:
        node = result._source
        if isinstance(node, TapeNode) and getattr(node, "forward", True):
            step = self._steps[node] = list(operands)
            for position, source, _, _ in node.edges:
                if isinstance(source, TapeNode) and source in self._steps:
                    step[position] = weakref.ref(source)

    def forget(self) -> None:
        for node in self._steps:
            if node.obstacle is None:
                node.operands, node.result, node.restore = (), None, self._restore

    def _restore(self) -> None:
        results: dict[TapeNode, Storage] = {}
        with watched_by(), set_grad_enabled(False):
            for node, step in self._steps.items():
                if node.restore is not None:
                    values = [results[x()] if _is_link(x) else _anew(x) for x in step]
                    results[node] = replay(node, values)
                    node.operands, node.result, node.restore = values, results[node], None


def _is_link(value: object) -> bool:
    return isinstance(value, weakref.ref)


def _anew(value: Storage) -> Storage:
    """In a trace, a copy: the compiler would otherwise reuse the first results, and keep them."""
    return value if modes.trace is None else modes.trace.add(primitives.copy, value)
