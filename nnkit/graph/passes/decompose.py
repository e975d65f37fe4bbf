"""Decomposition: replaces each named op by the graph of primitives that it stands for."""

from collections.abc import Callable

from nnkit.graph.ir import RESULT, Graph, NamedOp, Node, Target
from nnkit.graph.primitives import copy


def decompose(graph: Graph, target: Target) -> Graph:
    return inline(graph, lambda node, op: op.decompose(node, target))


def inline(graph: Graph, body_of: Callable[[Node, NamedOp], Graph | None]) -> Graph:
    """A named op with no body stays. A VJP repeats its forward pass, which is shared here."""
    nodes: list[Node] = []
    images: dict[Node, Node] = {}
    results: dict[Node, list[Node]] = {}
    shared: dict[object, Node] = {}
    for node in graph.nodes:
        operands = tuple(map(images.get, node.operands, node.operands))
        if node.primitive is RESULT and node.operands[0] in results:
            images[node] = results[node.operands[0]][node.params["index"]]
        elif isinstance(op := node.primitive, NamedOp) and (body := body_of(node, op)):
            inner = dict(zip(body.inputs, operands, strict=True))
            for each in body.nodes:
                if each not in inner:
                    given = tuple(map(inner.__getitem__, each.operands))
                    # A copy is there to have what follows computed again.
                    key = each.signature(), given, each.primitive is copy and len(nodes)
                    if key not in shared:
                        nodes.append(shared.setdefault(key, each.twin(given)))
                    inner[each] = shared[key]
            results[node] = [inner[x] for x in body.outputs]
            images[node] = results[node][0]
        else:
            nodes.append(
                node if operands == node.operands else images.setdefault(node, node.twin(operands))
            )
    outputs = [images.get(x, x) for x in graph.outputs]
    writes = {field: images.get(x, x) for field, x in graph.writes.items()}
    return Graph(nodes, graph.inputs, outputs, writes).pruned() if results else graph
