"""Common-subexpression elimination, constant folding, and removal of identities and empty ops."""

from collections.abc import Iterable
from functools import partial
from operator import lt

import numpy as np

from nnkit.graph import primitives
from nnkit.graph.dtypes import is_half
from nnkit.graph.ir import BOUND, CHECK, CONSTANT, INPUT, Graph, Node, constant, evaluate
from nnkit.graph.passes.products import before_widening
from nnkit.graph.primitives import BasicKey, Kind, Shape, slice_range, spelled_out
from nnkit.graph.sizes import is_symbolic, symbols_in

_LARGEST_FOLD = 1024


def simplify(graph: Graph) -> Graph:
    return graph.rewrite(partial(_simplified, {}))


def _simplified(seen: dict[object, Node], node: Node) -> Node:
    if node.kind is Kind.ELEMENTWISE and node.size:
        # Compute on what was broadcast, and broadcast the result.
        narrow = node.on(map(_before_broadcast, node.operands))
        if narrow is not node:
            return _shared(seen, _broadcast(_simplified(seen, narrow), node.shape))
        if node.primitive is primitives.copy:
            return node  # asked for so that what follows is computed again
    return _shared(seen, _reduced(node))


def _shared(seen: dict[object, Node], node: Node) -> Node:
    if node.primitive is INPUT:  # two of one shape look alike
        return node
    return seen.setdefault((node.signature(), node.operands), node)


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
    if node.primitive in (CONSTANT, BOUND) or node.results:
        return node
    if node.size == 0:
        return (
            _broadcast(constant(np.zeros((), node.dtype)), node.shape)
            if any(map(is_symbolic, node.shape))
            else constant(np.zeros(node.shape, node.dtype))
        )
    if node.primitive is not primitives.assemble and any(x.size == 0 for x in node.operands):
        if node.primitive is primitives.put:
            return node.operands[0]
        neutral = np.array(node.primitive is primitives.reduce_prod, node.dtype)  # of no terms
        return _reduced(_broadcast(constant(neutral), node.shape))
    if node.primitive is primitives.assemble:
        last, adds = node.operands[-1], node.params["adding"]
        is_whole = last.shape == node.shape and _is_forward(node.params["keys"][-1])
        if is_whole and (len(node.operands) == 1 or not adds):
            return last
        if adds and _covers_once(node):
            return Node(node.primitive, *node.operands, **node.params | {"adding": False})
    if node.kind is Kind.OPAQUE:
        return node
    # A folded broadcast would have to be read from memory, and so would a folded `arange`.
    limit = (
        1
        if node.kind is Kind.SOURCE or node.primitive is primitives.broadcast_to
        else _LARGEST_FOLD
    )
    if all(operand.primitive is CONSTANT for operand in node.operands) and _is_fixed(node, limit):
        return constant(evaluate(node, {}))
    if node.kind is Kind.REDUCTION:
        (operand,) = node.operands
        axes = tuple(axis for axis in node.params["axes"] if operand.shape[axis] != 1)
        return Node(node.primitive, operand, axes=axes) if axes else operand
    if node.primitive is primitives.broadcast_to:
        return _broadcast(node.operands[0], node.shape)
    if node.primitive is primitives.reshape:
        (operand,) = node.operands
        source = operand.operands[0] if operand.primitive is primitives.reshape else operand
        return source if source.shape == node.shape else node.on([source])
    if node.primitive is primitives.basic_slice and _keeps_all(node):
        return node.operands[0]
    if node.primitive is primitives.cast and is_half(node.dtype):
        return _narrowed(node)
    if node.primitive is primitives.multiply:
        for factor, other in (node.operands, node.operands[::-1]):
            if _is_constant(factor, 1) and other.shape == node.shape:
                return other
    return node


def _narrowed(cast: Node, depth: int = 3) -> Node:
    """A cast to 16 bits undoes a widening, and goes into the pieces of a concatenation.

    It goes only so deep, since an unrolled loop nests those without limit.
    """
    (wide,) = cast.operands
    if depth and wide.primitive is primitives.assemble and not wide.params["adding"]:
        return wide.on(_narrowed(cast.on([piece]), depth - 1) for piece in wide.operands)
    original = before_widening(wide)
    return original if original.dtype == cast.dtype else cast


def _is_fixed(node: Node, limit: int) -> bool:
    """Whether it is small, and no symbol says which elements it takes."""
    return not symbols_in(node.params) and node.size <= limit


def _is_forward(key: BasicKey) -> bool:
    return all(x is ... or (isinstance(x, slice) and (x.step or 1) > 0) for x in key)


def _keeps_all(view: Node) -> bool:
    return _is_forward(view.params["key"]) and view.shape == view.operands[0].shape


def _covers_once(assembled: Node) -> bool:
    """True of pieces that fill it, and lie in distinct cells of a grid."""
    if sum(piece.size for piece in assembled.operands) != assembled.size:
        return False
    keys = [spelled_out(key, len(assembled.shape)) for key in assembled.params["keys"]]
    cells = [
        tuple(map(_range_of, [x for x in key if x is not None], assembled.shape)) for key in keys
    ]
    return len(set(cells)) == len(cells) and all(map(_are_disjoint, zip(*cells, strict=True)))


def _range_of(item: int | slice, length: int) -> tuple[int, int, int]:
    """The lowest index that it takes, their count, and the distance between them."""
    if not isinstance(item, slice):
        return item + length if item < 0 else item, 1, 1
    start, count, step = slice_range(item, length)
    return start if step > 0 else start + (count - 1) * step, count, abs(step)


def _are_disjoint(ranges: Iterable[tuple[int, int, int]]) -> bool:
    starts, counts, steps = zip(*sorted(set(ranges)), strict=True)
    if (
        len(set(steps)) == 1
        and len({x % steps[0] for x in starts}) == len(starts)
        and not any(map(is_symbolic, starts))
    ):
        return True
    ends = [x + (count - 1) * step for x, count, step in zip(starts, counts, steps, strict=True)]
    return all(map(lt, ends, starts[1:]))


def _is_constant(node: Node, value: float) -> bool:
    return node.primitive is CONSTANT and node.size == 1 and node.params["value"].item() == value
