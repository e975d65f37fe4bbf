"""Lets a matrix product read its left operand through a reshape that no strides can express.

That is how a convolution's patches are multiplied without ever being stored.
"""

from collections import Counter
from itertools import accumulate
from operator import mul

from nnkit.graph import primitives
from nnkit.graph.layouts import is_view
from nnkit.graph.nodes import Graph, Node, marker
from nnkit.graph.primitives import Kind

MOST_FOLDED_AXES = 4

# `matmul`, whose left operand has its axes from `rows` up to `inner` in place of its rows, and
# those from `inner` on in place of its columns.
FOLDED_MATMUL = marker("folded_matmul", Kind.ROUTINE, lambda x, y, shape, **_: (shape, x.dtype))


def fold_products(graph: Graph) -> Graph:
    uses = Counter([*graph.results, *(x for node in graph.nodes for x in node.operands)])
    products = [node for node in graph.nodes if node.primitive is primitives.matmul]
    return graph.replaced({x: _folded(x) for x in products if uses[x.operands[0]] == 1})


def _folded(node: Node) -> Node:
    x, y = node.operands
    if x.primitive is not primitives.reshape or is_view(x):
        return node
    *stack, _, inner = x.shape
    sizes = [size for size in x.operands[0].shape if size > 1]
    stacked = sum(size > 1 for size in stack)
    tails = [1, *accumulate(sizes[stacked:][::-1], mul)]
    if sizes[:stacked] != [size for size in stack if size > 1] or inner not in tails:
        return node
    across = tails.index(inner)
    if max(across, len(tails) - 1 - across) > MOST_FOLDED_AXES:
        return node
    unfolded = Node(primitives.reshape, x.operands[0], shape=(*stack, *sizes[stacked:]))
    axes = {"rows": len(stack), "inner": len(unfolded.shape) - across}
    return Node(FOLDED_MATMUL, unfolded, y, shape=node.shape, **axes, **node.params)
