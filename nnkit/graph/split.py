"""Does a large reduction to one value row by row first, so that threads can share the rows."""

from nnkit.graph.nodes import Graph, Node
from nnkit.graph.primitives import Kind

_WORTH_SPLITTING = 1 << 15


def split_reductions(graph: Graph) -> Graph:
    return graph.rewrite(_split)


def _split(node: Node) -> Node:
    if node.kind is not Kind.REDUCTION or node.size > 1:
        return node
    (operand,), axes = node.operands, node.params["axes"]
    if operand.size < _WORTH_SPLITTING or len(axes) == 1:
        return node
    return Node(node.primitive, Node(node.primitive, operand, axes=axes[1:]), axes=axes[:1])
