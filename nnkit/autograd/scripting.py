"""Traces a composite op on small tensors, with its backward pass, into a script of NumPy calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.composite import Composite
from nnkit.autograd.modes import modes, recording, tracing
from nnkit.autograd.native import Plain
from nnkit.autograd.records import Record
from nnkit.autograd.tracing import Trace, Untraceable
from nnkit.backends.cpu.arrays import quiet
from nnkit.backends.cpu.large import kernels_allowed
from nnkit.backends.cpu.script import is_small, script
from nnkit.graph.nodes import INPUT, Node

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


class Script:
    """`run(*arrays)` gives the result and, if it records, a function for the gradients."""

    __slots__ = ("composite", "run", "tracked")

    def __init__(self, composite: Composite, run: Callable[..., Any], tracked: list[int]) -> None:
        self.composite, self.run, self.tracked = composite, run, tracked

    def pull(
        self, backward: Callable[..., Any], record: Record, gradient: Tensor, wanted: Sequence[int]
    ) -> list[Tensor]:
        if modes.recording or type(gradient._data) is not np.ndarray or modes.trace is not None:
            return self.composite.pull(record, gradient, wanted)
        arrays, shares = quiet.run(backward, gradient._data), []
        for position in wanted:
            shares.append(TensorBase.wrap(np.asarray(arrays[self.tracked.index(position)])))
        return shares


def make_script(
    function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> Script | None:
    """None if op by op would not run wholly on NumPy, since the script must give the same bits."""
    if not kernels_allowed():
        return None
    given = [Plain(x) if type(x) is np.ndarray else x for x in (*args, *kwargs.values())]
    composite, trace = Composite(function, tuple(kwargs), given), Trace()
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
