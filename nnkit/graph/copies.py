"""Inserts the copies that kernels need, since a view has no buffer of its own."""

from nnkit.graph import primitives
from nnkit.graph.layouts import NotAView, base_of, layout_of
from nnkit.graph.nodes import CHECK, Graph, Node
from nnkit.graph.primitives import Kind

# The other routines walk whole rows.
_TAKE_ANY_STRIDES = (primitives.matmul, primitives.assemble, primitives.argsort, CHECK)


def insert_copies(graph: Graph) -> Graph:
    return _isolate_results(graph.rewrite(_with_readable_operands))


def _copy(node: Node) -> Node:
    return Node(primitives.copy, node)


def _with_readable_operands(node: Node) -> Node:
    if node.primitive is primitives.reshape:
        try:
            layout_of(node)
        except NotAView:
            return node.on(map(_copy, node.operands))
    if node.kind is Kind.ROUTINE:
        return node.on(x if _is_readable(x, node) else _copy(x) for x in node.operands)
    return node


def _is_readable(operand: Node, routine: Node) -> bool:
    if base_of(operand).primitive is primitives.arange:  # exists only inside fused loops
        return False
    return routine.primitive in _TAKE_ANY_STRIDES or layout_of(operand).is_contiguous()


def _isolate_results(graph: Graph) -> Graph:
    """Makes each result a computed node of its own, so it can be stored where it must end up.

    The node may differ from the result in shape, though not in its bytes.
    """
    nodes, claimed = list(graph.nodes), set()

    def isolated(node: Node) -> Node:
        if node.primitive is primitives.reshape and base_of(node) is node.operands[0]:
            node = node.operands[0]  # the same bytes
        if node in claimed or node.kind in (Kind.SOURCE, Kind.VIEW):
            node = _copy(node)
            nodes.append(node)
        claimed.add(node)
        return node

    writes = {target: isolated(value) for target, value in graph.writes.items()}
    return Graph(nodes, graph.inputs, [isolated(node) for node in graph.outputs], writes)
