"""Turns a step into stages. The tasks of one stage may run at the same time."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from nnkit.backends.cpu.lowering.codegen import loop_tasks
from nnkit.backends.cpu.lowering.loops import each_tasks, scan_tasks
from nnkit.backends.cpu.lowering.products import product_tasks
from nnkit.backends.cpu.target import LANES, sparse_stretch
from nnkit.backends.cpu.tasks import Nested, Scratch, Task, calling, shared_out
from nnkit.backends.nests import Nest, assembling
from nnkit.backends.plans import CPU_TARGET
from nnkit.graph import primitives
from nnkit.graph.dtypes import DType
from nnkit.graph.ir import CHECK, EACH, Graph, Node
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.passes.products import FOLDED_MATMUL
from nnkit.graph.pipeline import schedule
from nnkit.graph.primitives import Primitive
from nnkit.graph.schedule.memory import Memory
from nnkit.graph.schedule.steps import IterationSpace, Step

Stages: TypeAlias = list[list[Task]]

_CHECK = """def kernel(args, arrays, first, last):
    return is_false(address(arrays, args, 0))
"""
PAUSE = Task("def kernel(args, arrays, first, last):\n    return 1\n", [])
_ZEROS = """def kernel(args, arrays, first, last):
    zeros(address(arrays, args, 0) + first, last - first)
    return 0
"""
_WORTH_A_THREAD = 1 << 16  # elements moved
_MOST_INSERTED = 64  # from here on, NumPy's vector sort beats insertion


def stages_of(step: Step, memory: Memory, threads: int) -> Stages:
    if step.space is not None:
        return [loop_tasks(Nest.of(step), threads)]
    (node,) = step.nodes
    if node.results:
        return _loop(node, [*map(layout_of, step.stored)], threads)
    if node.primitive not in _ROUTINES:
        return [[PAUSE]]  # the plan runs its array definition, and then goes on
    stages = _ROUTINES[node.primitive](node, threads)
    return stages[1:] if memory.is_patched_in_place(node) else stages


def _zeroed(node: Node, threads: int) -> list[Task]:
    parts = min(threads, node.size // _WORTH_A_THREAD)
    return shared_out(_ZEROS, [layout_of(node)], node.nbytes, parts)


def _assemble(node: Node, threads: int) -> Stages:
    zeroes, nests = assembling(node)
    return [_zeroed(node, threads)] * zeroes + [loop_tasks(nest, threads) for nest in nests]


def _rows(
    node: Node,
    operands: Sequence[Node],
    sizes: Sequence[int],
    units: int,
    moved: int,
    threads: int,
    dtype: DType | None = None,
) -> list[Task]:
    args: list[int | Layout] = [*map(layout_of, (*operands, node)), *sizes]
    parts = min(threads, moved // _WORTH_A_THREAD)
    return shared_out(
        calling(node.primitive.name, node.dtype if dtype is None else dtype), args, units, parts
    )


def _line_stride(node: Node) -> int:
    """0 if all lines share one vector of indices."""
    shape = node.operands[1].shape
    return shape[1] if len(shape) == 2 else 0


def _take(node: Node, threads: int) -> Stages:
    (outer, count, width), size = node.shape, node.operands[0].shape[1]
    return [
        _rows(
            node,
            node.operands,
            [size, count, width, _line_stride(node)],
            outer * count,
            node.size,
            threads,
        )
    ]


def _scatter(node: Node, values: Node, threads: int) -> list[Task]:
    outer, count, width = values.shape
    sizes = [node.size // (outer * width), count, width, _line_stride(node)]
    return _rows(node, [values, node.operands[1]], sizes, node.size // width, values.size, threads)


def _cumsum(node: Node, threads: int) -> Stages:
    outer, length, width = node.shape
    units, dtype = outer * -(-width // LANES), node.operands[0].dtype
    return [_rows(node, node.operands, [length, width], units, node.size, threads, dtype)]


def _smallest(node: Node, threads: int) -> Stages:
    (values,), count = node.operands, node.params["count"]
    if count > _MOST_INSERTED:
        return [[PAUSE]]
    return [
        _rows(node, [values], [values.shape[-1], count], node.size // count, values.size, threads)
    ]


def _sparse(node: Node, threads: int) -> list[Task]:
    indices, values, dense = node.operands
    (samples, count), width = indices.shape, dense.shape[1]
    gathers = node.primitive is primitives.sparse_matmul
    strides = [*layout_of(indices).strides, *layout_of(values).strides]
    sizes = [(dense if gathers else node).shape[0], samples, count, width, *strides]
    units = samples if gathers else -(-width // sparse_stretch())
    tasks = _rows(node, node.operands, sizes, units, indices.size * width, threads)
    size = 0 if gathers else node.shape[0] * min(width, sparse_stretch()) * node.dtype.itemsize
    return [x._replace(args=[*x.args, Scratch(part, size)]) for part, x in enumerate(tasks)]


def _nested(body: Graph) -> Nested:
    _, memory = schedule(body, CPU_TARGET)
    tasks = [task for step in memory.steps for (task,) in stages_of(step, memory, threads=1)]
    assert PAUSE not in tasks
    return Nested(tasks, memory)


def _loop(node: Node, results: list[Layout], threads: int) -> Stages:
    if node.primitive is EACH:
        return [each_tasks(node, results, threads, _nested)]
    firsts, stages = node.operands[: node.params["states"]], []
    for first, history in zip(firsts, results, strict=False):
        value, time = Node(primitives.copy, first), (history.shape[0] - 1) * node.params["reverse"]
        nest = Nest(IterationSpace(first.shape), [value], {value: history.at([time])})
        stages.append(loop_tasks(nest, threads))
    return [*stages, scan_tasks(node, results, threads, _nested)]


_ROUTINES: dict[Primitive, Callable[[Node, int], Stages]] = {
    CHECK: lambda node, threads: [[Task(_CHECK, [layout_of(node.operands[0])])]],
    primitives.matmul: lambda node, threads: [product_tasks(node, threads)],
    FOLDED_MATMUL: lambda node, threads: [product_tasks(node, threads)],
    primitives.assemble: _assemble,
    primitives.take: _take,
    primitives.scatter_add: lambda node, threads: [
        _zeroed(node, threads),
        _scatter(node, node.operands[0], threads),
    ],
    primitives.put: lambda node, threads: [
        loop_tasks(Nest.laying(node.operands[0], node, (...,)), threads),
        _scatter(node, node.operands[2], threads),
    ],
    primitives.cumsum: _cumsum,
    primitives.smallest: _smallest,
    primitives.sparse_matmul: lambda node, threads: [_sparse(node, threads)],
    primitives.sparse_outer: lambda node, threads: [_sparse(node, threads)],
}
