"""Loops whose body is traced as a graph of its own: `each` over a stack, and `scan` over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING, TypeAlias

from nnkit.backends.large import FUSED
from nnkit.core.cache import run_natively
from nnkit.core.composite import gradients_of
from nnkit.core.dispatch import custom_vjp
from nnkit.core.modes import modes, set_grad_enabled, tracing, watched_by
from nnkit.core.storage import TensorBase
from nnkit.core.tape import TapeNode
from nnkit.core.tracing import Trace
from nnkit.core.views import basic_slice, broadcast_unchecked, reshape_unchecked
from nnkit.graph.bodies import EACH, SCAN, Body, result_starts
from nnkit.graph.ir import INPUT, Graph, Node
from nnkit.graph.primitives import Primitive, Shape, broadcast_shapes

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


Function: TypeAlias = Callable[..., Sequence["Tensor"]]


def natively(function: partial[list[Tensor]], *arguments: Tensor) -> list[Tensor] | None:
    """Calls a function that uses the loops below; gives None where no kernel can run it."""
    if modes.trace is None:
        return run_natively(function, (function.func, *function.args), arguments)
    if any(x.device != "cpu" for x in arguments):  # a GPU wants all of the turns at once
        return None
    with set_grad_enabled(False), watched_by():
        return function(*arguments)


def each(function: Function, *operands: Tensor) -> list[Tensor]:
    """`function` of one matrix of each operand at a time. The axes before those broadcast."""
    stack = broadcast_shapes(*(x.shape[:-2] for x in operands))
    loop = _Loop(function, [(x.shape[-2:], x) for x in operands], repeatable_from=0)
    spread = [broadcast_unchecked(x, stack + x.shape[-2:]) for x in operands]
    return loop.emit(EACH, spread, [stack + x.shape for x in loop.body.sample.outputs])


def scan(
    step: Function,
    states: Sequence[Tensor],
    sequences: Sequence[Tensor],
    constants: Sequence[Tensor],
    reverse: bool = False,
) -> list[Tensor]:
    """Runs `step(*states, *items, *constants)`, which gives the next states and any more results.

    Returns each in order of time, and a state with its given value too. Samples, which are the rows
    of the states, items and results, must not affect each other.
    """
    inputs = [(x.shape, x) for x in states] + [(x.shape[1:], x) for x in sequences]
    loop = _Loop(step, inputs + [(x.shape, x) for x in constants], repeatable_from=len(states))
    outputs, length = loop.body.sample.outputs, len(sequences[0])
    results = [(length + (n < len(states)), *x.shape) for n, x in enumerate(outputs)]
    operands = [*states, *sequences, *constants]
    counts = {"states": len(states), "sequences": len(sequences)}
    return loop.emit(SCAN, operands, results, reverse=reverse, **counts)


class _Loop:
    """A result from `repeatable_from` on that the function gives twice is stored only once."""

    def __init__(
        self, function: Function, inputs: Sequence[tuple[Shape, Tensor]], repeatable_from: int
    ) -> None:
        self._function, self._own = function, repeatable_from
        self.body = Body(self._trace, [Node(INPUT, shape=s, dtype=x.dtype) for s, x in inputs])

    def _trace(self, inputs: Sequence[Node]) -> Graph:
        trace, own = Trace(), self._own
        with tracing(trace), set_grad_enabled(False), watched_by():
            results = self._function(*(TensorBase.wrap(trace.argument(x)) for x in inputs))
            nodes = [trace.read(x) for x in results]
        distinct = list(dict.fromkeys(nodes[own:]))
        self._picks = [*range(own), *(own + distinct.index(node) for node in nodes[own:])]
        return trace.graph([*nodes[:own], *distinct])

    def emit(
        self, loop: Primitive, operands: Sequence[Tensor], results: Sequence[Shape], **params: int
    ) -> list[Tensor]:
        assert modes.trace is not None
        nodes = map(modes.trace.read, operands)
        flat = TensorBase.wrap(
            modes.trace.add(loop, *nodes, body=self.body, results=tuple(results), **params)
        )
        views = [
            reshape_unchecked(basic_slice(flat, (slice(start, start + prod(shape)), ...)), shape)
            for start, shape in zip(result_starts(results), results, strict=False)
        ]
        return [views[pick] for pick in self._picks]


def matrix_by_matrix(
    name: str, function: partial[Tensor], operands: Sequence[Tensor], work: Shape
) -> Tensor:
    """`function(*operands)`, which is pure, and broadcasts all but the last two axes.

    Its one bound argument holds its settings.
    `work` is the shape of its largest intermediate. The backward pass keeps only operands.
    """
    identity = function.func, function.args[0]
    results = None
    # A trace goes by one matrix alone, so that a new batch size needs no other kernel.
    is_worthwhile = prod(work) >= FUSED if modes.trace is None else prod(work[-2:]) >= 1024
    if is_worthwhile and all(x.size for x in operands):
        results = natively(partial(_forward, *identity), *operands)
    if results is None:
        return function(*operands)

    def vjp(node: TapeNode, gradient: Tensor, wanted: Sequence[int]) -> Sequence[Tensor]:
        given = [gradient, *node.all_operands()]
        backward = partial(_backward, tuple(wanted), *identity)
        cotangents = None if modes.grad_enabled else natively(backward, *given)
        return gradients_of(function, wanted, *given) if cotangents is None else cotangents

    def replay(*operands: Tensor) -> Tensor:
        return matrix_by_matrix(name, function, operands, work)

    return custom_vjp(name, replay, vjp, operands, results[0])


def _forward(function: Callable[..., Tensor], settings: object, *operands: Tensor) -> list[Tensor]:
    return each(lambda *matrices: [function(settings, *matrices)], *operands)


def _backward(
    wanted: Sequence[int], function: Callable[..., Tensor], settings: object, *given: Tensor
) -> list[Tensor]:
    return each(partial(gradients_of, partial(function, settings), wanted), *given)
