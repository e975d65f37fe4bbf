"""Loops: `each` over a stack, and `scan` over time.

For a backend that has loops, each is one node whose body is a graph. For any other, the function
takes the whole stack at once, band by band; or runs step by step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from nnkit.backends.plans import CUDA_TARGET, NUMPY_TARGET
from nnkit.core.composite import gradients_of
from nnkit.core.conversion import widen
from nnkit.core.dispatch import custom_vjp, results_of
from nnkit.core.modes import modes, no_grad, tracing, watched_by
from nnkit.core.storage import TensorBase
from nnkit.core.tape import TapeNode
from nnkit.core.tracing import Trace
from nnkit.core.views import broadcast_unchecked
from nnkit.graph import primitives
from nnkit.graph.dtypes import is_half
from nnkit.graph.ir import EACH, INPUT, SCAN, Graph, Node, Target
from nnkit.graph.primitives import Shape, broadcast_shapes
from nnkit.graph.sizes import identical, in_loop, loop_turn, minimum
from nnkit.ops.joining import concatenate, stack

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

Function = Callable[..., Sequence["Tensor"]]
# From the start of a band and its count of rows, those of the rows that it needs of each operand.
Reach: TypeAlias = Callable[[int, int], Sequence[tuple[int, int]]]


def target_for(x: Tensor) -> Target:
    """What the backend that will compute on `x` asks of a decomposition."""
    target = modes.trace and modes.trace.target
    return (target or NUMPY_TARGET) if x.device == "cpu" else CUDA_TARGET


def each(function: Callable[..., Tensor], reach: Reach, *operands: Tensor) -> Tensor:
    """`function` of one matrix of each operand at a time, so that its work stays in cache.

    It takes a band of the first operand's rows, and gives those rows of the result. It is pure, and
    broadcasts all but the last two axes. In a loop, the backward pass keeps only the operands.
    """
    if not (target_for(operands[0]).has_loops and all(x.size for x in operands)):
        return _band_by_band(function, reach, *operands)

    def vjp(node: TapeNode, gradient: Tensor, wanted: Sequence[int]) -> Sequence[Tensor]:
        given = node.all_operands()
        if modes.grad_enabled:
            return gradients_of(partial(_band_by_band, function, reach), wanted, gradient, *given)
        backward = partial(gradients_of, function, wanted)
        return _each(backward, reach, [gradient], given, wanted)

    (result,) = _each(lambda *matrices: [function(*matrices)], reach, [], operands, [0])
    return custom_vjp("each", partial(each, function, reach), vjp, operands, result)


def _each(
    function: Function,
    reach: Reach,
    extras: Sequence[Tensor],
    operands: Sequence[Tensor],
    results: Sequence[int],
) -> list[Tensor]:
    """The `extras` are cut as the first operand is, and the results as the operands they name."""
    heights, size = [x.shape[-2] for x in operands], target_for(operands[0]).band
    bands = -(-heights[0] // size)
    start = 0 if identical(bands, 1) else loop_turn() * size
    count = in_loop(minimum(heights[0] - start, size), minimum(heights[0], size))
    starts, counts = zip(*reach(start, count), strict=True)
    rows = [n if n is count else in_loop(n, most) for n, most in zip(counts, heights, strict=True)]

    given, cuts = [*extras, *operands], [*[0] * len(extras), *range(len(operands))]
    leading = broadcast_shapes(*(x.shape[:-2] for x in given))
    stacks = [broadcast_unchecked(x.detach(), leading + x.shape[-2:]) for x in given]
    shapes = [(rows[n], x.shape[-1]) for n, x in zip(cuts, given, strict=True)]
    is_banded = [x is start and n is count for x, n in zip(starts, rows, strict=True)]
    is_whole = [
        identical(bands, 1) and identical(*pair) for pair in zip(rows, heights, strict=True)
    ]
    summed = [not (is_banded[n] or is_whole[n]) for n in results]

    def terms(*matrices: Tensor) -> list[Tensor]:
        return [_unrounded(x) if s else x for x, s in zip(function(*matrices), summed, strict=True)]

    params = {
        "body": body_of(terms, stacks, shapes),
        "bands": bands,
        "starts": tuple(starts[n] for n in (*cuts, *results)),
        "heights": tuple(heights[n] for n in results),
        "summed": tuple(summed),
    }
    loop: list[Tensor] = results_of(EACH, stacks, params)
    return loop


def _unrounded(term: Tensor) -> Tensor:
    """In float32 or wider, as it was before any cast to its operand's dtype."""
    is_cast = term._data.primitive is primitives.cast and is_half(term.dtype)
    return widen(TensorBase.wrap(term._data.operands[0]) if is_cast else term)


def _band_by_band(function: Callable[..., Tensor], reach: Reach, *operands: Tensor) -> Tensor:
    height, size = operands[0].shape[-2], target_for(operands[0]).band

    def band(start: int, count: int) -> Tensor:
        pairs = zip(operands, reach(start, count), strict=True)
        return function(
            *(x if identical(n, x.shape[-2]) else x[..., at : at + n, :] for x, (at, n) in pairs)
        )

    if height <= size:
        return band(0, height)
    starts = range(0, height, size)
    return concatenate([band(at, min(size, height - at)) for at in starts], -2)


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
        body = body_of(step, operands, shapes)
        distinct = list(dict.fromkeys(body.outputs[count:]))  # one that comes twice is stored once
        params = {"states": count, "sequences": len(sequences), "sums": 0, "reverse": reverse}
        stored = replace(body, outputs=[*body.outputs[:count], *distinct])
        results = results_of(SCAN, operands, {"body": stored, "has_samples": True, **params})
        return [
            *results[:count],
            *(results[count + distinct.index(x)] for x in body.outputs[count:]),
        ]
    order, turns = slice(None, None, -1 if reverse else 1), [states]
    for items in [*zip(*sequences, strict=True)][order]:
        turns.append(step(*turns[-1][:count], *items, *constants))
    return [stack([turn[n] for turn in turns[n >= count :]][order]) for n in range(len(turns[-1]))]


def body_of(function: Function, operands: Sequence[Tensor], shapes: Sequence[Shape]) -> Graph:
    """`shapes` are those of its inputs. It has no symbolic numbers, only sizes."""
    assert modes.trace is not None
    trace = Trace(modes.trace.symbols)
    inputs = [Node(INPUT, shape=s, dtype=x.dtype) for s, x in zip(shapes, operands, strict=True)]
    with tracing(trace), no_grad(), watched_by():
        results = function(*[TensorBase.wrap(trace.argument(x)) for x in inputs])
        return trace.graph([*map(trace.read, results)])
