"""Lets a matrix product read its operands where they lie, in place of a copy.

The left one may be behind a reshape that no strides can express: that is how a convolution's
patches are multiplied without being stored. The right one may be a weight in 16 bits.
"""

from collections import Counter
from functools import reduce
from itertools import accumulate
from operator import mul

from nnkit.graph import primitives
from nnkit.graph.dtypes import FLOAT32, is_half
from nnkit.graph.layouts import is_view, views_on_base
from nnkit.graph.nodes import Graph, Node, marker
from nnkit.graph.primitives import Kind

MOST_FOLDED_AXES = 4

# `matmul`, whose left operand has its axes from `rows` up to `inner` in place of its rows, and
# those from `inner` on in place of its columns. Its right operand is widened as it is read.
FOLDED_MATMUL = marker("folded_matmul", Kind.ROUTINE, lambda x, y, shape, **_: (shape, x.dtype))


def fold_products(graph: Graph) -> Graph:
    uses = Counter([*graph.results, *(x for node in graph.nodes for x in node.operands)])
    replacements = {}
    for node in graph.nodes:
        if node.primitive is primitives.matmul:
            x, y = node.operands
            left, axes = _unfolded(x) if uses[x] == 1 else (x, {})
            right = _before_widening(y)
            if left is not x or right is not y:
                params = {"shape": node.shape, **axes, **node.params}
                replacements[node] = Node(FOLDED_MATMUL, left, right, **params)
    return graph.replaced(replacements)


def _before_widening(y: Node) -> Node:
    base, views = views_on_base(y)
    is_widened = base.primitive is primitives.cast and base.dtype == FLOAT32
    if not (is_widened and is_half(base.operands[0].dtype)):
        return y
    return reduce(lambda narrow, view: view.on([narrow]), views, base.operands[0])


def _unfolded(x: Node) -> tuple[Node, dict[str, int]]:
    """What a reshape was made from, and which of its axes start the rows and the columns."""
    if x.primitive is not primitives.reshape or is_view(x):
        return x, {}
    *stack, _, inner = x.shape
    sizes = [size for size in x.operands[0].shape if size > 1]
    stacked = sum(size > 1 for size in stack)
    tails = [1, *accumulate(sizes[stacked:][::-1], mul)]
    if sizes[:stacked] != [size for size in stack if size > 1] or inner not in tails:
        return x, {}
    across = tails.index(inner)
    if max(across, len(tails) - 1 - across) > MOST_FOLDED_AXES:
        return x, {}
    unfolded = Node(primitives.reshape, x.operands[0], shape=(*stack, *sizes[stacked:]))
    return unfolded, {"rows": len(stack), "inner": len(unfolded.shape) - across}
