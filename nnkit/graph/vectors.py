"""Turns a product with one vector, or a few, into multiplications and sums, which fuse.

Such a product uses each element of its matrix once, so tiles and packing would only slow it.
"""

from functools import partial, reduce

from nnkit.graph import primitives
from nnkit.graph.layouts import NotAView, is_view, layout_of
from nnkit.graph.nodes import Graph, Node
from nnkit.graph.primitives import BasicKey

_FEW = 3


def unfold_vector_products(graph: Graph) -> Graph:
    return graph.rewrite(_unfolded)


def _flipped(node: Node) -> Node:
    *stack, down, across = range(len(node.shape))
    return Node(primitives.transpose, node, axes=(*stack, across, down))


def _key(node: Node, axis: int, position: int) -> BasicKey:
    return *[slice(None)] * (len(node.shape) + axis), slice(position, position + 1), ...


def _line(node: Node, axis: int, position: int) -> Node:
    return Node(primitives.subarray, node, key=_key(node, axis, position))


def _lies_by_columns(node: Node) -> bool:
    try:
        return min(node.shape[-2:]) > 1 and layout_of(node).strides[-2] == 1
    except NotAView:
        return False


def _unfolded(node: Node) -> Node:
    if node.primitive is not primitives.matmul:
        return node
    x, y = node.operands
    y = _flipped(y) if node.params["transposed"] else y
    (rows, inner), columns = x.shape[-2:], y.shape[-1]
    if 0 < inner <= _FEW:
        terms = [Node(primitives.multiply, _line(x, -1, n), _line(y, -2, n)) for n in range(inner)]
        return reduce(partial(Node, primitives.add), terms)
    if 1 < min(rows, columns) <= _FEW and is_view(x):
        axis = -2 if rows < columns else -1
        pairs = [
            (_line(x, -2, n), y) if axis == -2 else (x, _line(y, -1, n))
            for n in range(node.shape[axis])
        ]
        lines = [_unfolded(Node(primitives.matmul, *pair, transposed=False)) for pair in pairs]
        keys = tuple(_key(node, axis, n) for n in range(len(lines)))
        return Node(primitives.assemble, *lines, shape=node.shape, keys=keys, adding=False)
    if 1 not in node.shape[-2:] or (node.shape[-2] > 1 and not is_view(x)):  # that would be copied
        return node
    # Either way round, the summed axis comes last; then it is turned to follow the memory.
    pair, axis = (x, _flipped(y)), len(node.shape) - 1
    if any(map(_lies_by_columns, pair)):
        pair, axis = (_flipped(x), y), axis - 1
    total = Node(primitives.reduce_sum, Node(primitives.multiply, *pair), axes=(axis,))
    return Node(primitives.reshape, total, shape=node.shape)
