"""`vmap`: traces a function on one example, and runs its graph on all of them at once."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import wraps
from typing import Any

import numpy as np

from nnkit.autograd.proxies import in_own_dtype, standing_for
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.transforms import trees
from nnkit.autograd.transforms.tapes import Cotangents, Reach, joined, pull_back
from nnkit.backends.plans import CPU_TARGET, NUMPY_TARGET
from nnkit.core.conversion import cast
from nnkit.core.modes import modes, no_grad
from nnkit.core.regions import Region
from nnkit.core.tape import Edge
from nnkit.errors import ArgumentError, ShapeError, StructureError
from nnkit.graph.dtypes import UINT64
from nnkit.interrupts import collector_paused
from nnkit.ops.batching import Batcher, Value
from nnkit.ops.creation import arange
from nnkit.ops.shapes import moveaxis


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`fn` for each index of an axis of its arguments, with the results stacked, and no loop.

    `in_axes` is that axis, or a tuple with one for each argument: an integer, None for what all
    examples share, or a container of those. Keyword arguments go along axis 0. `out_axes` places
    the new axis in the results likewise. Each example gets its own random draws. `fn` runs once, so
    it may read no tensor's value, and may assign to a field only what is the same for all. A
    gradient that it takes stops at the mapped arguments.
    """

    @wraps(fn, updated=())
    @collector_paused  # it would scan the growing graph again and again
    def vmapped(*args: Any, **kwargs: Any) -> Any:
        outer = modes.trace
        region = Region("nn.vmap", (outer.target or CPU_TARGET) if outer else NUMPY_TARGET)
        mapping = _Mapping(region)
        given = args, kwargs
        axes = trees.beside(given, (in_axes, 0), "in_axes")
        examples = [
            x if axis is None else standing_for(x, mapping.example_of(x, axis))
            for x, axis in zip(trees.beside(given, given, ""), axes, strict=True)
        ]
        args, kwargs = trees.filled(given, examples, shares=True)
        if not mapping.fed:
            raise ArgumentError("expected an argument to map over, but in_axes leaves none")
        region.examples = (
            *region.examples,
            mapping.example_of(cast(arange(mapping.size), UINT64), 0),
        )
        with region.entered():
            returned = fn(*args, **kwargs)
            outputs = trees.leaves(returned)
            nodes = [*map(region.read, outputs)]
        axes = trees.beside(returned, out_axes, "out_axes")
        results = mapping.results(outputs, nodes, len(outputs))
        return trees.filled(returned, map(mapping.placed, results, nodes, axes))

    return vmapped


class _Mapping:
    """One call, or one backward pass through it."""

    size: int

    def __init__(self, region: Region) -> None:
        self._region = region
        self.fed: dict[int, Tensor] = {}  # by the identity of a stand-in; the examples come first
        self._stand_ins: list[Tensor] = []
        self._values: dict[Any, Value] = {}

    def example_of(self, given: Any, axis: Any) -> Tensor:
        if not hasattr(given, "shape") or not isinstance(axis, int | np.integer):
            raise ArgumentError(
                f"expected a tensor or an array and an integer axis, got {type(given).__name__} "
                f"and {axis!r}; for an argument that all examples share, give None in in_axes"
            )
        whole = in_own_dtype(given)
        if not -whole.ndim <= axis < whole.ndim:
            raise ShapeError(f"cannot map over axis {axis} of an argument of shape {whole.shape}")
        whole = moveaxis(whole, int(axis), 0) if axis else whole
        if not self.fed:
            self.size = whole.shape[0]
        if whole.shape[0] != self.size:
            raise ShapeError(
                f"expected {self.size} examples, as in the first argument; got {whole.shape[0]}"
            )
        example = self._region.stand_in(whole.shape[1:], whole, whole._tracked)
        self._stand_ins.append(example)
        self.fed[id(example)], self._values[example._data] = whole, Value(whole.detach(), True)
        return example

    def results(
        self, outputs: Sequence[Tensor], nodes: Sequence[Any], stacked: int
    ) -> list[Tensor]:
        """The first `stacked` outputs for each example, and then the sums of the others."""
        region = self._region
        captured = {node: Value(x) for node, x in region.captured.items()}
        batcher = Batcher(self.size, captured | self._values, region.failures)
        with no_grad():
            for check in region.checks:
                batcher.value(check)
            results = [*map(batcher.batched, nodes[:stacked]), *map(batcher.total, nodes[stacked:])]
            written = {target: batcher.value(x) for target, x in region.writes.items()}
        if any(value.is_batched for value in written.values()):
            raise StructureError(
                "nn.vmap cannot assign each example's own value to one field, as a batch norm in "
                "training would; call eval() on it, or run the model through nn.call"
            )
        for target, value in written.items():
            region.fields[target]._write(value.tensor)
        region.finish()
        self._values = batcher.values

        def vjp(cotangents: Cotangents, edges: list[Edge]) -> list[Tensor]:
            return self._backward(outputs, stacked, cotangents, edges)

        reaches = [Reach.of(x, region.since) for x in outputs if modes.grad_enabled]
        return joined(region, results, reaches, self.fed, vjp)

    @collector_paused
    def _backward(
        self, outputs: Sequence[Tensor], stacked: int, cotangents: Cotangents, edges: list[Edge]
    ) -> list[Tensor]:
        region, again = self._region, copy(self)
        again.fed, again._values = dict(self.fed), dict(self._values)
        again._stand_ins = list(self._stand_ins)
        given = [again.example_of(g, 0) if n < stacked else g for n, g in cotangents.items()]
        order = sorted(range(len(edges)), key=lambda n: id(edges[n][1]) not in self.fed)
        with region.entered():
            sources = [edges[n][1] for n in order]
            found = pull_back([outputs[n] for n in cotangents], given, sources, region.since)
            gradients = [g for g in found if g is not None]  # all are, as the edges were reached
            nodes = [*map(region.read, gradients)]
        own = sum(id(edge[1]) in self.fed for edge in edges)
        results = dict(zip(order, again.results(gradients, nodes, own), strict=True))
        return [results[n] for n in range(len(edges))]

    def placed(self, result: Tensor, node: Any, axis: int | None) -> Tensor:
        if axis is not None:
            return moveaxis(result, 0, axis) if axis else result
        if self._values[node].is_batched:
            raise ArgumentError("out_axes is None for a result that differs between the examples")
        return result[0]
