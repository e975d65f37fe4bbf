"""Lowers `each` and `scan` loops: where the arrays of the body lie, in each turn and each band."""

from collections.abc import Callable, Sequence
from math import prod
from typing import TypeAlias

from nnkit.backends.cpu.tasks import Nested, Scratch, Task, TurnArgs, calling, parts_for
from nnkit.graph import primitives
from nnkit.graph.ir import INPUT, Graph, Node
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.sizes import active_symbols, identical, in_loop, loop_turn, same_shape

# From a body, the byte offsets of its arrays in a band, and the counts of bands and of parts.
Lower: TypeAlias = Callable[[Graph, Sequence[int], int, int], Nested]

_WORTH_A_THREAD = 1 << 15  # elements of a scan's results
_FEWEST_SAMPLES = 4  # each thread reads all of the weights, at every step


def each_task(node: Node, results: list[Layout], threads: int, lower: Lower) -> Task:
    """The results that are summed must be zero already. Threads share the matrices."""
    stacks, summed = [*map(layout_of, node.operands), *results], node.params["summed"]
    body, stack = node.params["body"], node.operands[0].shape[:-2]
    shapes = [x.shape for x in (*body.inputs, *body.outputs)]
    matrices = [*map(_input, stacks, shapes)]
    body = _inlined(body, matrices[: len(node.operands)])
    body = _adding(body, matrices[len(node.operands) :], summed)

    is_output = [False] * len(node.operands) + [not x for x in summed]
    order = sorted(range(len(stacks)), key=is_output.__getitem__)
    stacks, starts = [stacks[n] for n in order], [node.params["starts"][n] for n in order]
    shifts = [start * _bytes(x, -2) for start, x in zip(starts, stacks, strict=True)]
    parts = parts_for(prod(stack), threads)
    return _task(lower(body, shifts, node.params["bands"], parts), stacks, stack, False)


def _adding(body: Graph, totals: Sequence[Node], summed: Sequence[bool]) -> Graph:
    """The outputs that are `summed` are added to their totals instead, which become inputs."""
    ends = list(zip(totals, body.outputs, summed, strict=True))
    sums = {total: Node(primitives.add, total, x) for total, x, is_summed in ends if is_summed}
    outputs = [x for _, x, is_summed in ends if not is_summed]
    return Graph([*body.nodes, *sums, *sums.values()], [*body.inputs, *sums], outputs, sums)


def scan_task(node: Node, results: list[Layout], threads: int, lower: Lower) -> Task:
    """The first states must be in their results already, and the sums zero.

    If there are samples, each thread takes a band of them.
    """
    states, reverse, stacks = (
        node.params["states"],
        node.params["reverse"],
        len(results) - node.params["sums"],
    )
    given, end = [*map(layout_of, node.operands)], states + node.params["sequences"]
    length, histories, fixed = (
        given[states].shape[0],
        results[:stacks],
        [*given[end:], *results[stacks:]],
    )

    def from_time(x: Layout, time: int) -> Layout:
        return x._replace(offset=x.offset + time * x.strides[0])

    moving = [
        *(from_time(x, reverse) for x in histories[:states]),
        *given[states:end],
        *(from_time(x, 1 - reverse) for x in histories[:states]),
        *histories[states:],
    ]
    if reverse:
        moving = [
            from_time(x, length - 1)._replace(strides=(-x.strides[0], *x.strides[1:]))
            for x in moving
        ]
    shapes, shifts, parts = [x.shape[1:] for x in moving], [0] * len(moving), 1
    if node.params["has_samples"]:
        samples, elements = given[states].shape[1], sum(prod(x.shape) for x in histories)
        parts = parts_for(samples // _FEWEST_SAMPLES, threads, elements // _WORTH_A_THREAD)
        band = 0 if identical(parts, 1) else loop_turn()
        first = samples * band // parts
        rows = in_loop(samples * (band + 1) // parts - first, samples)
        shapes, shifts = (
            [(rows, x.shape[2]) for x in moving],
            [first * _bytes(x, 1) for x in moving],
        )
    inputs = [*map(_input, moving[:end], shapes), *(_input(x, x.shape) for x in given[end:])]
    body = _inlined(node.params["body"], inputs)
    assert all(map(same_shape, [x.shape for x in body.outputs], shapes[end:]))
    body = _adding(
        body, [_input(x, x.shape) for x in results], [n >= stacks for n in range(len(results))]
    )
    shifts[end:end] = [0] * len(fixed)
    moving[end:end] = [x._replace(strides=(0,)) for x in fixed]
    return _task(lower(body, shifts, parts, parts), moving, (length,), True)


def _bytes(x: Layout, axis: int) -> int:
    return x.strides[axis] * x.base.dtype.itemsize


def _input(x: Layout, shape: Sequence[int]) -> Node:
    strides = x.strides[len(x.strides) - len(shape) :]
    return Node(INPUT, shape=shape, dtype=x.base.dtype, strides=strides)


def _inlined(body: Graph, inputs: Sequence[Node]) -> Graph:
    with active_symbols().active():  # its named ops are traced again
        return body.inlined(inputs)


def _task(body: Nested, arrays: list[Layout], turns: Sequence[int], shares_bands: bool) -> Task:
    constants = [node.params["value"].ctypes.data for node in body.memory.constants]
    axes = [(size, *(_bytes(x, axis) for x in arrays)) for axis, size in enumerate(turns)]
    args = TurnArgs(
        body=body,
        tasks=len(body.tasks),
        bands=body.bands,
        turns=prod(turns),
        parts=body.parts,
        shares_bands=int(shares_bands),
        arrays=arrays,
        array_count=len(arrays),
        axes=axes[::-1],
        axis_count=len(axes),
        constants=constants,
        constant_count=len(constants),
        arena=Scratch(0),
    )
    return Task(calling("run_turns"), args, body.parts, body.parts)
