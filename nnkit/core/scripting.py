"""Traces a composite op on small tensors, with its backward pass, into a script of NumPy calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nnkit.backends.numpy_ops import fresh_quiet
from nnkit.backends.numpy_script import is_small, script
from nnkit.core.composite import Composite, is_first_order
from nnkit.core.modes import tracing
from nnkit.core.storage import TensorBase
from nnkit.core.tape import TapeNode
from nnkit.core.tracing import Trace, Untraceable
from nnkit.graph.ir import INPUT, Node

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


class Script:
    """`function(*arrays)` gives the result and, if it records, a function for the gradients."""

    __slots__ = ("_composite", "_function", "_reached")

    def __init__(
        self, composite: Composite, function: Callable[..., Any], reached: list[int]
    ) -> None:
        self._composite, self._function, self._reached = composite, function, reached

    def run(self, tensors: Sequence[TensorBase], arrays: list[Any]) -> Tensor:
        results = fresh_quiet().run(self._function, *arrays)
        data = np.asarray(results[0])
        if not self._reached:
            return TensorBase.wrap(data)
        vjp = partial(self._vjp, results[1])
        return self._composite.as_one_step(data, vjp, tensors, arrays, self._reached)

    def _vjp(
        self, backward: Callable[..., Any], node: TapeNode, gradient: Tensor, wanted: Sequence[int]
    ) -> list[Tensor]:
        if not is_first_order(gradient):
            return self._composite.vjp(node, gradient, wanted)
        arrays, cotangents = fresh_quiet().run(backward, gradient._data), []
        for position in wanted:
            cotangents.append(TensorBase.wrap(np.asarray(arrays[self._reached.index(position)])))
        return cotangents


class ScriptTrace(Trace):
    """A composite op that would take its kernels ends it."""


def make_script(composite: Composite, tensors: Sequence[TensorBase]) -> Script | None:
    """None if op by op would not run wholly on NumPy, since the script must give the same bits."""
    trace = ScriptTrace()
    call = composite.traced(trace, tensors)
    if call is None:
        return None
    results, reached, upstream = [call.result], call.reached(), None
    if reached:
        upstream = trace.argument(Node(INPUT, shape=call.result.shape, dtype=call.result.dtype))
        try:
            with tracing(trace):
                results += call.vjp(TensorBase.wrap(upstream), reached)
        except Untraceable:
            return None
    graph = trace.graph([trace.read(x) for x in results])
    if not is_small(graph):
        return None
    return Script(composite, script(graph, trace.failures, upstream), reached)
