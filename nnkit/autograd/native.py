"""Runs a pure function as one plan, or one script if it is small, traced once for each layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.modes import modes, recording, tracing
from nnkit.autograd.tracing import Trace
from nnkit.backends.cpu import large
from nnkit.backends.cpu.arrays import quiet
from nnkit.backends.cpu.script import is_small, script
from nnkit.errors import Error
from nnkit.graph.nodes import CHECK, Graph
from nnkit.graph.primitives import Kind

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

SIMPLE_SETTINGS = frozenset({type(None), bool, int, str})


class Plain(TensorBase):
    """A NumPy array among the arguments, which has yet to take its dtype from a tensor."""

    __slots__ = ()
    is_plain = True


def setting_key(setting: object) -> object:
    """Equal for settings that act alike; None for what is no small, plain value."""
    kind = type(setting)
    if kind in SIMPLE_SETTINGS or isinstance(setting, np.dtype):
        return kind, setting
    if kind is float or isinstance(setting, np.generic):
        return kind, setting or str(setting)  # the sign of a zero counts
    if isinstance(setting, tuple | list) and len(setting) <= 16:
        items = tuple(map(setting_key, setting))
        return None if None in items else (kind, items)
    return None


def run_natively(
    function: Callable[..., Sequence[Tensor]], identity: object, arguments: Sequence[Any]
) -> list[Tensor] | None:
    """The results of `function(*arguments)`, unrecorded; or None if it should just be called.

    Functions with the same `identity` must do the same. They may read no tensor's value, and take
    only tensors and small settings.
    """
    if modes.trace is not None or modes.watchers or not large.kernels_allowed():
        return None
    arrays = []
    outline: list[object] = []
    for argument in arguments:
        if isinstance(argument, TensorBase) and type(argument._data) is np.ndarray:
            arrays.append(argument._data)
            outline.append((argument.is_plain, *large.layout_key(argument._data)))
        elif key := setting_key(argument):
            outline.append(key)
        else:
            return None
    request = large.Keyed((identity, *outline), (function, arguments))
    run = _runner(request)
    request.value = None  # the cache may have kept the request
    return None if run is None else [TensorBase.wrap(np.asarray(array)) for array in run(arrays)]


@lru_cache(large.MOST_PLANS)
def _runner(request: large.Keyed) -> Callable[[list[Any]], list[Any]] | None:
    graph, failures = traced(*request.value)
    if not computes(graph):
        return None
    if not is_small(graph):
        return large.pure_plan(graph, failures).run
    on_numpy = script(graph, failures)
    return lambda arrays: quiet.run(on_numpy, *arrays)


def traced(
    function: Callable[..., Sequence[Tensor]], arguments: Sequence[Any], checked: bool = False
) -> tuple[Graph, list[Callable[..., Error]]]:
    """The graph, and the errors of its checks. With `checked`, those are known to pass."""
    trace = Trace()

    def stand_in(argument: Any) -> Any:
        if not isinstance(argument, TensorBase):
            return argument
        node = trace.argument(large.input_for(*large.layout_key(argument._data)))
        return Plain(node) if argument.is_plain else TensorBase.wrap(node)

    with tracing(trace), recording(False):
        graph = trace.graph([trace.read(x) for x in function(*map(stand_in, arguments))])
    if checked:
        graph = graph._replace(nodes=[x for x in graph.nodes if x.primitive is not CHECK]).pruned()
    return graph, trace.failures


def computes(graph: Graph) -> bool:
    """If it only takes views, a plan would copy what costs nothing."""
    return any(node.kind not in (Kind.SOURCE, Kind.VIEW) for node in graph.nodes)
