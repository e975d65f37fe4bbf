"""Loops: `each` over a stack, and `scan` over time.

For a backend that has loops, each is one node whose body is a graph. For any other, the function
takes the whole stack at once, or runs step by step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from nnkit.backends.plans import CUDA_TARGET, NUMPY_TARGET
from nnkit.core.composite import gradients_of
from nnkit.core.dispatch import custom_vjp, results_of
from nnkit.core.modes import modes, no_grad, tracing, watched_by
from nnkit.core.storage import TensorBase
from nnkit.core.tape import TapeNode
from nnkit.core.tracing import Trace
from nnkit.core.views import broadcast_unchecked
from nnkit.graph.ir import EACH, INPUT, SCAN, Graph, Node, Target
from nnkit.graph.primitives import Primitive, Shape, broadcast_shapes
from nnkit.ops.joining import stack

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

Function = Callable[..., Sequence["Tensor"]]


def target_for(x: Tensor) -> Target:
    """What the backend that will compute on `x` asks of a decomposition."""
    target = modes.trace and modes.trace.target
    return target or (NUMPY_TARGET if x.device == "cpu" else CUDA_TARGET)


def each(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """`function` of one matrix of each operand at a time, so that its work stays in cache.

    The function is pure, and broadcasts all but the last two axes. The backward pass keeps only
    the operands.
    """
    if not (target_for(operands[0]).has_loops and all(x.size for x in operands)):
        return function(*operands)

    def vjp(node: TapeNode, gradient: Tensor, wanted: Sequence[int]) -> Sequence[Tensor]:
        given = [gradient, *node.all_operands()]
        backward = partial(gradients_of, function, wanted)
        return backward(*given) if modes.grad_enabled else _each(backward, given)

    (result,) = _each(lambda *matrices: [function(*matrices)], operands)
    return custom_vjp("each", partial(each, function), vjp, operands, result)


def _each(function: Function, operands: Sequence[Tensor]) -> list[Tensor]:
    leading = broadcast_shapes(*(x.shape[:-2] for x in operands))
    stacks = [broadcast_unchecked(x.detach(), leading + x.shape[-2:]) for x in operands]
    return _loop(EACH, function, stacks, [x.shape[-2:] for x in operands])


def scan(
    step: Function,
    states: Sequence[Tensor],
    sequences: Sequence[Tensor],
    constants: Sequence[Tensor],
    reverse: bool = False,
) -> list[Tensor]:
    """Runs `step(*states, *items, *constants)`, which gives the next states and any more results.

    Returns each in order of time, and a state with its given value too. The rows of the states,
    items and results are samples, which must not affect each other. Threads share them, so `step`
    must be a named op, whose node takes any number of rows.
    """
    operands, count = [*states, *sequences, *constants], len(states)
    is_recorded = modes.grad_enabled and any(x.requires_grad for x in operands)
    if target_for(states[0]).has_loops and states[0].size and not is_recorded:
        shapes = [*(x.shape for x in states), *(x.shape[1:] for x in sequences)]
        shapes += [x.shape for x in constants]
        sizes = {"states": count, "sequences": len(sequences)}
        return _loop(SCAN, step, operands, shapes, reverse=reverse, **sizes)
    order, turns = slice(None, None, -1 if reverse else 1), [states]
    for items in [*zip(*sequences, strict=True)][order]:
        turns.append(step(*turns[-1][:count], *items, *constants))
    return [stack([turn[n] for turn in turns[n >= count :]][order]) for n in range(len(turns[-1]))]


def _loop(
    loop: Primitive,
    function: Function,
    operands: Sequence[Tensor],
    shapes: Sequence[Shape],
    **params: Any,
) -> list[Tensor]:
    """`shapes` are those of the body's inputs. A result that it gives twice is stored once."""
    trace, own = Trace(), params.get("states", 0)
    inputs = [Node(INPUT, shape=s, dtype=x.dtype) for s, x in zip(shapes, operands, strict=True)]
    with tracing(trace), no_grad(), watched_by():
        nodes = [
            trace.read(x) for x in function(*[TensorBase.wrap(trace.argument(x)) for x in inputs])
        ]
    distinct = list(dict.fromkeys(nodes[own:]))
    body: Graph = trace.graph([*nodes[:own], *distinct])
    results = results_of(loop, operands, {"body": body, **params})
    return [*results[:own], *(results[own + distinct.index(node)] for node in nodes[own:])]
