"""Rematerialization: finds the values that cost less to compute again than to store and load."""

from typing import NamedTuple

from nnkit.graph import primitives as p
from nnkit.graph.ir import Graph, Node
from nnkit.graph.layouts import base_of
from nnkit.graph.primitives import Kind

_SIMPLE = {
    *(p.add, p.subtract, p.multiply, p.negative, p.absolute),
    *(p.maximum, p.minimum, p.clip, p.where, p.less, p.less_equal, p.equal),
}
_LONGEST = 8


class _Chain(NamedTuple):
    start: Node  # the one operand from outside that is not broadcast
    nodes: frozenset[Node]


def stored_anyway(graph: Graph) -> set[Node]:
    read = (x for node in graph.nodes if node.kind is Kind.OPAQUE for x in node.operands)
    return {base_of(node) for node in (*read, *graph.results)}


def cheap_nodes(graph: Graph) -> set[Node]:
    """The ends of short chains of simple arithmetic on one value."""
    stored = stored_anyway(graph)
    chains: dict[Node, _Chain] = {}
    for node in graph.nodes:
        widens = node.primitive is p.cast and node.nbytes > node.operands[0].nbytes
        if not (node.primitive in _SIMPLE or widens) or node in stored or node.size == 1:
            continue
        parts = [
            chains.get(x) or _Chain(x, frozenset()) for x in node.operands if is_whole(x, node)
        ]
        starts, nodes = {x.start for x in parts}, frozenset({node}).union(*(x.nodes for x in parts))
        # Reading a field later would keep its update from being made in place.
        if (
            len(starts) == 1
            and len(nodes) <= _LONGEST
            and base_of(parts[0].start) not in graph.writes
        ):
            chains[node] = _Chain(parts[0].start, nodes)
    return {node for node, chain in chains.items() if node.nbytes >= chain.start.nbytes}


def is_whole(operand: Node, node: Node) -> bool:
    """Whether the operand has an element of its own for each of the node's."""
    return operand.size == node.size <= base_of(operand).size
