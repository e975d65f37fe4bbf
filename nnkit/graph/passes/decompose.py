"""Decomposition: replaces each named op by the graph of primitives that it stands for."""

from nnkit.graph.ir import RESULT, Graph, NamedOp, Node, Target


def decompose(graph: Graph, target: Target) -> Graph:
    """A named op's VJP repeats its forward pass; `simplify` then shares the two."""
    nodes: dict[Node, None] = {}
    images: dict[Node, Node] = {}
    inlined: dict[Node, Graph] = {}
    for node in graph.nodes:
        if node.primitive is RESULT and node.operands[0] in inlined:
            images[node] = inlined[node.operands[0]].outputs[node.params["index"]]
            continue
        operands = [images[operand] for operand in node.operands]
        if isinstance(node.primitive, NamedOp):
            inlined[node] = node.primitive.decompose(node, target).inlined(operands)
            nodes |= dict.fromkeys(inlined[node].nodes)
            images[node] = inlined[node].outputs[0]
        else:
            images[node] = node.on(operands)
            nodes[images[node]] = None
    writes = {field: images[value] for field, value in graph.writes.items()}
    return Graph(list(nodes), graph.inputs, [images[x] for x in graph.outputs], writes).pruned()
