"""Lowers a step to stages of tasks. The tasks of one stage may run at the same time."""

from collections.abc import Callable
from typing import TypeAlias

from nnkit.backends.cpu.lowering.codegen import loop_tasks
from nnkit.backends.cpu.lowering.loops import each_tasks, scan_tasks
from nnkit.backends.cpu.lowering.products import product_tasks
from nnkit.backends.cpu.target import LANES, sparse_stretch
from nnkit.backends.cpu.tasks import (
    IndexArgs,
    LineArgs,
    Nested,
    Scratch,
    SparseArgs,
    Task,
    calling,
    shared_out,
    spans,
)
from nnkit.backends.nests import Nest, assembling
from nnkit.backends.plans import CPU_TARGET
from nnkit.graph import primitives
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
    zeros(uint8, address(arrays, args, 0) + first, last - first)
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
    if node.primitive not in _KERNELS:
        return [[PAUSE]]  # the plan runs this node in NumPy, and then resumes
    stages = _KERNELS[node.primitive](node, threads)
    return stages[1:] if memory.is_updated_in_place(node) else stages


def _zeroed(node: Node, threads: int) -> list[Task]:
    return shared_out(_ZEROS, [layout_of(node)], node.nbytes, _parts(node.size, threads))


def _assemble(node: Node, threads: int) -> Stages:
    zeroes, nests = assembling(node)
    return [_zeroed(node, threads)] * zeroes + [loop_tasks(nest, threads) for nest in nests]


def _parts(moved: int, threads: int) -> int:
    return min(threads, moved // _WORTH_A_THREAD)


def _indexed(node: Node, x: Node, threads: int) -> list[Task]:
    """A gather from the rows of `x`, or a scatter of them."""
    indices, picked = node.operands[1], node if node.primitive is primitives.take else x
    outer, picks, width = picked.shape
    size = x.shape[1] if picked is node else node.size // (outer * width)
    args = IndexArgs(
        x=layout_of(x),
        indices=layout_of(indices),
        result=layout_of(node),
        size=size,
        picks=picks,
        width=width,
        index_down=picks if len(indices.shape) == 2 else 0,
    )
    adding = node.primitive is primitives.scatter_add
    source = calling("take", x.dtype) if picked is node else calling("scatter", x.dtype, adding)
    return shared_out(source, args, node.size // width, _parts(picked.size, threads))


def _cumsum(node: Node, threads: int) -> Stages:
    (x,), (outer, length, width) = node.operands, node.shape
    args = LineArgs(layout_of(x), layout_of(node), length, width)
    units = outer * -(-width // LANES)
    return [shared_out(calling("cumsum", x.dtype), args, units, _parts(x.size, threads))]


def _smallest(node: Node, threads: int) -> Stages:
    (x,), count = node.operands, node.params["count"]
    if count > _MOST_INSERTED:
        return [[PAUSE]]
    args = LineArgs(layout_of(x), layout_of(node), length=x.shape[-1], width=count)
    units = node.size // count
    return [shared_out(calling("smallest", x.dtype), args, units, _parts(x.size, threads))]


def _sparse(node: Node, threads: int) -> Stages:
    indices, values, dense, result = map(layout_of, (*node.operands, node))
    (samples, entries), width, stretch = indices.shape, dense.shape[1], sparse_stretch()
    gathers = node.primitive is primitives.sparse_matmul
    features = (dense if gathers else result).shape[0]
    sizes = features, samples, entries, width, *indices.strides, *values.strides
    scratch = 0 if gathers else features * min(width, stretch) * node.dtype.itemsize
    units, moved = samples if gathers else -(-width // stretch), samples * entries * width
    source, tasks = calling(node.primitive.name, node.dtype), []
    for part, span in enumerate(spans(units, _parts(moved, threads))):
        args = SparseArgs(indices, values, dense, result, Scratch(part, scratch), *sizes)
        tasks.append(Task(source, args, *span))
    return [tasks]


def _nested(body: Graph) -> Nested:
    _, memory = schedule(body, CPU_TARGET)
    tasks = [task for step in memory.steps for (task,) in stages_of(step, memory, threads=1)]
    assert PAUSE not in tasks, f"every op in the body of a loop needs a kernel:\n{body}"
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


_KERNELS: dict[Primitive, Callable[[Node, int], Stages]] = {
    CHECK: lambda node, threads: [[Task(_CHECK, [layout_of(node.operands[0])])]],
    primitives.matmul: lambda node, threads: [product_tasks(node, threads)],
    FOLDED_MATMUL: lambda node, threads: [product_tasks(node, threads)],
    primitives.assemble: _assemble,
    primitives.take: lambda node, threads: [_indexed(node, node.operands[0], threads)],
    primitives.scatter_add: lambda node, threads: [
        _zeroed(node, threads),
        _indexed(node, node.operands[0], threads),
    ],
    primitives.put: lambda node, threads: [
        loop_tasks(Nest.laying(node.operands[0], node, (...,)), threads),
        _indexed(node, node.operands[2], threads),
    ],
    primitives.cumsum: _cumsum,
    primitives.smallest: _smallest,
    primitives.sparse_matmul: _sparse,
    primitives.sparse_outer: _sparse,
}
