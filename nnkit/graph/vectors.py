"""Turns a matrix product with a vector into a multiplication and a sum, which fuse.

Such a product uses each element of its matrix once, so tiles and packing would only slow it.
"""

from nnkit.graph import primitives
from nnkit.graph.layouts import NotAView, is_view, layout_of
from nnkit.graph.nodes import Graph, Node


def unfold_vector_products(graph: Graph) -> Graph:
    return graph.rewrite(_unfolded)


def _flipped(node: Node) -> Node:
    *stack, down, across = range(len(node.shape))
    return Node(primitives.transpose, node, axes=(*stack, across, down))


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
    if x.shape[-1] == 1:
        return Node(primitives.multiply, x, y)
    if 1 not in node.shape[-2:] or (node.shape[-2] > 1 and not is_view(x)):  # that would be copied
        return node
    # Either way round, the summed axis comes last; then it is turned to follow the memory.
    pair, axis = (x, _flipped(y)), len(node.shape) - 1
    if any(map(_lies_by_columns, pair)):
        pair, axis = (_flipped(x), y), axis - 1
    total = Node(primitives.reduce_sum, Node(primitives.multiply, *pair), axes=(axis,))
    return Node(primitives.reshape, total, shape=node.shape)
