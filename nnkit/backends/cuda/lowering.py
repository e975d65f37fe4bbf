"""Lowers a step to kernel launches, or to calls of CuPy for an opaque op.

After a failed check the kernels do nothing, while CuPy's calls go on. Those write only to the arena
and to outputs, and an index that is out of range wraps around there, so they do no harm. Only
a sum over ranks and a callback reach further, so they wait to see that the checks have held.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkit.backends.cuda.arrays import Cuda
from nnkit.backends.cuda.codegen import Launch, launch_of
from nnkit.backends.cuda.prelude import CHECK_SOURCE
from nnkit.backends.nests import Nest, assembling
from nnkit.graph import primitives
from nnkit.graph.ir import CALLBACK, CHECK, Node
from nnkit.graph.layouts import layout_of
from nnkit.graph.primitives import Array, Primitive, last_of_repeats
from nnkit.graph.schedule.memory import Memory
from nnkit.graph.schedule.steps import IterationSpace, Step


class Call(NamedTuple):
    """`function(gpu, failure, *arrays, **params)`, where `failure` is 0 while checks hold."""

    function: Callable[..., None]
    nodes: Sequence[Node]
    params: Mapping[str, Any] = {}


Action: TypeAlias = Launch | Call


def actions_of(step: Step, memory: Memory) -> list[Action]:
    if step.space is not None:
        return [launch_of(Nest.of(step))] if 0 not in step.space.shape else []
    (node,) = step.nodes
    if node.primitive is CHECK:
        return [Launch(CHECK_SOURCE, [layout_of(node.operands[0]), node.params["number"] + 1])]
    if node.primitive is CALLBACK:
        return [Call(call_back, [*step.stored, *node.operands], node.params)]
    actions: list[Action]
    if node.primitive is primitives.assemble:
        zeroes, nests = assembling(node)
        actions = [*map(launch_of, [_zeroing(node)] * zeroes + nests)]
    elif node.primitive is primitives.put:
        start = launch_of(Nest.laying(node.operands[0], node, (...,)))
        actions = [start, Call(_put, [node, *node.operands[1:]])]
    else:
        op = {"matmul": _multiply, "all_reduce": _send}.get(node.primitive.name, _by_definition)
        return [Call(partial(op, node.primitive), [node, *node.operands], node.params)]
    return actions[1:] if memory.is_updated_in_place(node) else actions


def _zeroing(node: Node) -> Nest:
    zero = Node(primitives.cast, Node(primitives.arange, size=1), dtype=node.dtype)
    return Nest(IterationSpace(node.shape), [zero], {zero: layout_of(node)})


def _multiply(_: Primitive, gpu: Cuda, failure: Array, *arrays: Array, **params: Any) -> None:
    result, x, y = arrays
    gpu.cupy.matmul(x, y.swapaxes(-1, -2) if params["transposed"] else y, out=result)


def _by_definition(op: Primitive, gpu: Cuda, failure: Array, *arrays: Array, **params: Any) -> None:
    _as_bits(arrays[0])[...] = _as_bits(gpu.run(op, arrays[1:], params))


def _send(op: Primitive, gpu: Cuda, failure: Array, *arrays: Array, **params: Any) -> None:
    if not failure.get():
        _by_definition(op, gpu, failure, *arrays, **params)


def call_back(gpu: Cuda, failure: Array, *arrays: Array, run: Callable[..., None]) -> None:
    if not failure.get():
        results = [np.empty(x.shape, x.dtype) for x in arrays[:2]]
        run(*results, *map(gpu.download, arrays[2:]))
        for target, result in zip(arrays, results, strict=False):
            target.set(result)


def _put(gpu: Cuda, failure: Array, result: Array, indices: Array, rows: Array) -> None:
    """Scatters rows. `result` may be a field, so after a failed check it keeps its values."""
    table = _as_bits(result).reshape((rows.shape[0], -1, rows.shape[2]))
    wanted = last_of_repeats(gpu.cupy, indices, _as_bits(rows), table.shape[1])
    table[:, indices] = gpu.cupy.where(failure, table.take(indices, axis=1), wanted)


def _as_bits(array: Array) -> Array:
    """An integer view. CuPy moves every integer dtype, but not always bfloat16."""
    return array.view(np.dtype(f"u{array.dtype.itemsize}"))
