"""Turns a step into stages. The tasks of one stage may run at the same time."""

from nnkit.backends.cpu.codegen import loop_tasks
from nnkit.backends.cpu.products import product_tasks
from nnkit.backends.cpu.tasks import Task, calling, shared_out
from nnkit.graph import primitives
from nnkit.graph.fusion import Domain, Step
from nnkit.graph.layouts import Layout, layout_of
from nnkit.graph.nodes import CHECK, Node

_CHECK = """def kernel(block, arrays, first, last):
    return is_false(address(arrays, block, 0))
"""
_ZEROS = """def kernel(block, arrays, first, last):
    zeros(address(arrays, block, 0) + first, last - first)
    return 0
"""
_WORTH_A_THREAD = 1 << 15  # elements moved


def stages_of(step: Step, threads: int) -> list[list[Task]]:
    if step.domain is not None:
        stores = {node: layout_of(node) for node in step.stored}
        return [loop_tasks(step.domain, step.nodes, stores, threads)]
    (node,) = step.nodes
    if node.primitive is CHECK:
        return [[Task(_CHECK, [layout_of(node.operands[0])])]]
    if node.primitive is primitives.matmul:
        return [product_tasks(node, threads)]
    if node.primitive is primitives.assemble:
        return _assemble(node, threads)
    return _indexed(node, threads)


def _zeroed(node: Node, threads: int) -> list[Task]:
    return shared_out(
        _ZEROS, [layout_of(node)], node.nbytes, min(threads, node.size // _WORTH_A_THREAD)
    )


def _assemble(node: Node, threads: int) -> list[list[Task]]:
    covered = sum(piece.size for piece in node.operands) == node.size
    stages = [] if covered else [_zeroed(node, threads)]
    for piece, key in zip(node.operands, node.params["keys"], strict=True):
        if piece.size:
            copy = Node(primitives.copy, piece)
            region = layout_of(node).viewed(primitives.subarray, key=key)
            stages.append(loop_tasks(Domain(piece.shape), [copy], {copy: region}, threads))
    return stages


def _indexed(node: Node, threads: int) -> list[list[Task]]:
    """`take` or `scatter_add`. The block: three arrays, the table's size, a count, a width."""
    values, indices = node.operands
    table, picked = (values, node) if node.primitive is primitives.take else (node, values)
    block: list[int | Layout] = [*map(layout_of, (values, indices, node))]
    block += [table.shape[1], *picked.shape[1:]]
    source, parts = calling(node.primitive.name, node.dtype), picked.size // _WORTH_A_THREAD
    tasks = shared_out(source, block, node.shape[0] * node.shape[1], min(threads, parts))
    return [tasks] if table is values else [_zeroed(node, threads), tasks]
