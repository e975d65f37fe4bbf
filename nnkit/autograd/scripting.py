"""Traces a composite op on small tensors, with its backward pass, into a script of NumPy calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.composite import Composite, is_plain_pull
from nnkit.autograd.modes import modes, recording, tracing
from nnkit.autograd.records import FunctionRecord, Record, edges_of
from nnkit.autograd.tracing import Trace, Untraceable
from nnkit.backends.cpu.arrays import quiet
from nnkit.backends.cpu.script import is_small, script
from nnkit.graph.nodes import INPUT, Node

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


class Script:
    """`function(*arrays)` gives the result and, if it records, a function for the gradients."""

    __slots__ = ("_composite", "_function", "_tracked")

    def __init__(
        self, composite: Composite, function: Callable[..., Any], tracked: list[int]
    ) -> None:
        self._composite, self._function, self._tracked = composite, function, tracked

    def run(self, tensors: Sequence[TensorBase], arrays: list[Any]) -> Tensor:
        results = quiet.run(self._function, *arrays)
        data = np.asarray(results[0])
        if len(results) == 1:
            return TensorBase.wrap(data)
        pull, composite = partial(self._pull, results[1]), self._composite
        edges = edges_of(tensors)
        record = FunctionRecord(composite.name, composite.redo, pull, edges, arrays, None)
        return TensorBase.wrap(data, record)

    def _pull(
        self, backward: Callable[..., Any], record: Record, gradient: Tensor, wanted: Sequence[int]
    ) -> list[Tensor]:
        if not is_plain_pull(gradient):
            return self._composite.pull(record, gradient, wanted)
        arrays, shares = quiet.run(backward, gradient._data), []
        for position in wanted:
            shares.append(TensorBase.wrap(np.asarray(arrays[self._tracked.index(position)])))
        return shares


class ScriptTrace(Trace):
    """A composite op that would take its kernels ends it."""


def make_script(composite: Composite, given: Sequence[Any]) -> Script | None:
    """None if op by op would not run wholly on NumPy, since the script must give the same bits."""
    trace = ScriptTrace()
    tensors = [x for x in given if isinstance(x, TensorBase)]
    tracked = [n for n, x in enumerate(tensors) if x._tracked and modes.recording]

    def stand_in(like: TensorBase) -> Tensor:
        return TensorBase.wrap(trace.argument(Node(INPUT, shape=like.shape, dtype=like.dtype)))

    try:
        with tracing(trace), recording(False):
            arguments = composite.arguments([stand_in(x) for x in tensors])
            y, pull = composite.differentiable(tracked, arguments, create_graph=False)
            upstream = stand_in(y) if y._tracked else None
            results = [y] if upstream is None else [y, *pull(upstream)]
            graph = trace.graph([trace.read(x) for x in results])
    except Untraceable:
        return None
    if not is_small(graph):
        return None
    seed = None if upstream is None else upstream._data
    return Script(composite, script(graph, trace.failures, seed), tracked)
