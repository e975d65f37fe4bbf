"""Runs a pure function as one plan, or one script if it is small, traced once for each layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from nnkit.backends import large
from nnkit.backends.devices import kernels_allowed
from nnkit.backends.numpy_ops import fresh_quiet
from nnkit.backends.numpy_script import is_small, script
from nnkit.core.arguments import describe
from nnkit.core.modes import modes, set_grad_enabled, tracing
from nnkit.core.storage import TensorBase
from nnkit.core.tracing import Trace
from nnkit.errors import Error
from nnkit.graph.ir import CHECK, Graph
from nnkit.graph.primitives import Kind

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def run_natively(
    function: Callable[..., Sequence[Tensor]], identity: object, arguments: Sequence[Any]
) -> list[Tensor] | None:
    """The results of `function(*arguments)`, unrecorded; or None if it should just be called.

    Functions with the same `identity` must do the same. They may read no tensor's value, and take
    only tensors and small settings.
    """
    if modes.trace is not None or modes.watchers or not kernels_allowed():
        return None
    call = describe(arguments, [identity])
    if call is None:
        return None
    key, tensors, arrays = call
    assert not any(x.is_weak for x in tensors)
    request = large.Keyed(key, (function, arguments))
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
    return lambda arrays: fresh_quiet().run(on_numpy, *arrays)


def traced(
    function: Callable[..., Sequence[Tensor]], arguments: Sequence[Any], checked: bool = False
) -> tuple[Graph, list[Callable[..., Error]]]:
    """The graph, and the errors of its checks. With `checked`, those are known to pass."""
    trace = Trace()

    def stand_in(argument: Any) -> Any:
        if not isinstance(argument, TensorBase):
            return argument
        return TensorBase.wrap(trace.argument(large.input_like(argument._data)))

    with tracing(trace), set_grad_enabled(False):
        graph = trace.graph([trace.read(x) for x in function(*map(stand_in, arguments))])
    if checked:
        graph = graph._replace(nodes=[x for x in graph.nodes if x.primitive is not CHECK]).pruned()
    return graph, trace.failures


def computes(graph: Graph) -> bool:
    """If it only takes views, a plan would copy what costs nothing."""
    return any(node.kind not in (Kind.SOURCE, Kind.VIEW) for node in graph.nodes)
