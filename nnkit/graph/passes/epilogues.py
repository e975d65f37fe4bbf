"""Epilogue fusion: a product adds its bias, rectifies and rounds to bfloat16 while in registers.

That pays where it spares a pass over the result, or halves it. Anything else that follows a product
is left to loop fusion, which joins it to the norm or the activation that comes next.
"""

from collections import Counter

from nnkit.graph import primitives
from nnkit.graph.dtypes import is_bfloat16
from nnkit.graph.ir import CONSTANT, Graph, Node
from nnkit.graph.layouts import is_view, layout_of
from nnkit.graph.passes.products import FOLDED_MATMUL, PRODUCTS, QUANTIZED_MATMUL, is_matvec
from nnkit.graph.passes.rematerialization import stored_anyway
from nnkit.graph.primitives import Shape


def fuse_epilogues(graph: Graph) -> Graph:
    uses = Counter([*graph.results, *(x for node in graph.nodes for x in node.operands)])
    stored = stored_anyway(graph)
    fused: dict[Node, Node] = {}  # for each node, the product that would give its elements
    for node in graph.nodes:
        first = node.operands[0] if node.operands else node
        if node.primitive in PRODUCTS and not is_matvec(node):
            fused[node] = node
        elif first in fused and uses[first] == 1 and (product := _extended(fused[first], node)):
            fused[node] = product
    replacements = {
        node: Node(primitives.reshape, product, shape=node.shape)
        for node, product in fused.items()
        if node.primitive not in (*PRODUCTS, primitives.reshape)
        if node in stored or is_bfloat16(node.dtype)
    }
    return graph.replaced(replacements)


def _extended(product: Node, node: Node) -> Node | None:
    """The product with `node` at the end of its epilogue, if it can go there."""
    operands, params = product.operands, {"shape": product.shape, **product.params}
    is_quantized, other = product.primitive is QUANTIZED_MATMUL, node.operands[-1]
    is_bare = len(operands) == (4 if is_quantized else 2) and "rectifies" not in params
    if node.size != product.size:
        return None
    if node.primitive is primitives.reshape:
        return product
    if node.primitive is primitives.add and is_bare and not is_bfloat16(product.dtype):
        if node.shape[-1:] != product.shape[-1:] or not _is_one_row(other, node.shape):
            return None
        operands = *operands, other
    elif node.primitive is primitives.maximum and _is_zero(other):
        params["rectifies"] = True
    elif (
        node.primitive is primitives.cast
        and is_bfloat16(node.dtype)
        and is_bfloat16(operands[1].dtype)
    ):
        params["dtype"] = node.dtype
    else:
        return None
    return Node(QUANTIZED_MATMUL if is_quantized else FOLDED_MATMUL, *operands, **params)


def _is_one_row(bias: Node, shape: Shape) -> bool:
    """Whether, in this shape, it is one contiguous row that repeats."""
    if not is_view(bias):
        return False
    *others, last = zip(shape, layout_of(bias).over(shape).strides, strict=True)
    return last[1] == 1 and all(size == 1 or stride == 0 for size, stride in others)


def _is_zero(node: Node) -> bool:
    return node.primitive is CONSTANT and node.size == 1 and not any(node.params["value"].tobytes())
