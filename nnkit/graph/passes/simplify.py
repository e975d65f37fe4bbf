"""Common-subexpression elimination, constant folding, and removal of identities and empty ops."""

import numpy as np

from nnkit.graph import primitives
from nnkit.graph.ir import CHECK, CONSTANT, INPUT, Graph, Node, constant, evaluate
from nnkit.graph.primitives import Kind, Shape

_LARGEST_FOLD = 1024


def simplify(graph: Graph) -> Graph:
    seen: dict[object, Node] = {}

    def shared(node: Node) -> Node:
        if node.primitive is INPUT:  # two of one shape look alike
            return node
        return seen.setdefault((node.signature(), node.operands), node)

    def simplified(node: Node) -> Node:
        if node.kind is Kind.ELEMENTWISE and node.size:
            # Compute on what was broadcast, and broadcast the result.
            narrow = node.on(map(_before_broadcast, node.operands))
            if narrow is not node:
                return shared(_broadcast(simplified(narrow), node.shape))
        if node.primitive is primitives.copy and node.size:
            return node  # asked for so that what follows is computed again
        return shared(_reduced(node))

    return graph.rewrite(simplified)


def _before_broadcast(node: Node) -> Node:
    return node.operands[0] if node.primitive is primitives.broadcast_to else node


def _broadcast(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    return Node(primitives.broadcast_to, _before_broadcast(node), shape=shape)


def _reduced(node: Node) -> Node:
    """A node with the same value that costs no more."""
    if node.primitive is CHECK:
        return constant(True) if _is_constant(node.operands[0], 1) else node
    if node.primitive is CONSTANT:
        return node
    if node.size == 0:
        return constant(np.zeros(node.shape, node.dtype))
    if node.primitive is not primitives.assemble and any(x.size == 0 for x in node.operands):
        if node.primitive is primitives.put:
            return node.operands[0]
        neutral = np.array(node.primitive is primitives.reduce_prod, node.dtype)  # of no terms
        return _reduced(_broadcast(constant(neutral), node.shape))
    if node.primitive is primitives.assemble and node.params["adding"] and _covers_once(node):
        return Node(node.primitive, *node.operands, **node.params | {"adding": False})
    if node.kind is Kind.OPAQUE:
        return node
    # A folded broadcast would have to be read from memory, and so would a folded `arange`.
    limit = (
        1
        if node.kind is Kind.SOURCE or node.primitive is primitives.broadcast_to
        else _LARGEST_FOLD
    )
    if node.size <= limit and all(operand.primitive is CONSTANT for operand in node.operands):
        return constant(evaluate(node, {}))
    if node.kind is Kind.REDUCTION:
        (operand,) = node.operands
        axes = tuple(axis for axis in node.params["axes"] if operand.shape[axis] > 1)
        return Node(node.primitive, operand, axes=axes) if axes else operand
    if node.primitive is primitives.broadcast_to:
        return _broadcast(node.operands[0], node.shape)
    if node.primitive is primitives.reshape:
        (operand,) = node.operands
        source = operand.operands[0] if operand.primitive is primitives.reshape else operand
        return source if source.shape == node.shape else node.on([source])
    if node.primitive is primitives.basic_slice and _keeps_all(node):
        return node.operands[0]
    if node.primitive is primitives.multiply:
        for factor, other in (node.operands, node.operands[::-1]):
            if _is_constant(factor, 1) and other.shape == node.shape:
                return other
    return node


def _keeps_all(view: Node) -> bool:
    forward = all(
        x is ... or (isinstance(x, slice) and (x.step or 1) > 0) for x in view.params["key"]
    )
    return forward and view.shape == view.operands[0].shape


def _covers_once(assembled: Node) -> bool:
    if sum(piece.size for piece in assembled.operands) != assembled.size:
        return False
    covered = np.zeros(assembled.shape, bool)
    for key in assembled.params["keys"]:
        covered[key] = True
    return bool(covered.all())


def _is_constant(node: Node, value: float) -> bool:
    return node.primitive is CONSTANT and node.size == 1 and node.params["value"].item() == value
