"""Layout propagation: an op computes in its operands' memory order, and its result is transposed.

Transposes then meet and cancel. So images stay channels-last from one convolution to the next,
whatever norms, activations and sums lie between.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nnkit.graph import primitives
from nnkit.graph.ir import Graph, Node
from nnkit.graph.layouts import base_of, is_view, layout_of
from nnkit.graph.primitives import Axes, BasicKey, Kind, NotAView


def follow_memory_order(graph: Graph) -> Graph:
    return graph.rewrite(_reordered)


def outputs_as_they_lie(graph: Graph) -> tuple[Graph, list[tuple[int, Axes]]]:
    """Leaves the last transposes to the caller: each output's position, and its axes."""
    nodes, outputs, orders = list(graph.nodes), list(graph.outputs), []
    for position, output in enumerate(graph.outputs):
        if output.kind is Kind.VIEW and (order := _order_that_fills(output)):
            shape = tuple(output.shape[axis] for axis in order)
            outputs[position] = Node(primitives.reshape, base_of(output), shape=shape)
            nodes.append(outputs[position])
            if order != (axes := tuple(sorted(order))):
                orders.append((position, tuple(map(order.index, axes))))
    return replace(graph, nodes=nodes, outputs=outputs).pruned(), orders


def _order_that_fills(view: Node) -> Axes | None:
    """The order of its axes in which it is the whole of a computed node, if there is one."""
    order, base = _commonest_order([view], len(view.shape)), base_of(view)
    if view.size != base.size or base.kind is Kind.SOURCE or not is_view(view):
        return None
    is_whole = layout_of(view).viewed(primitives.transpose, axes=order).is_contiguous()
    return order if is_whole else None


def transposed(node: Node, axes: Sequence[int]) -> Node:
    """The simplest view that has the axes of `node` in this order."""
    if node.primitive is primitives.transpose:
        return transposed(node.operands[0], [node.params["axes"][axis] for axis in axes])
    moved = [axis for axis in axes if node.shape[axis] != 1]
    if moved != sorted(moved):
        return Node(primitives.transpose, node, axes=tuple(axes))
    shape = tuple(node.shape[axis] for axis in axes)
    return node if shape == node.shape else Node(primitives.reshape, node, shape=shape)


def _reordered(node: Node) -> Node:
    ndim, params = len(node.shape), node.params
    if node.primitive is primitives.transpose:
        return transposed(node.operands[0], params["axes"])
    if node.kind is Kind.REDUCTION:
        order = _commonest_order(node.operands, ndim)
        params = {"axes": tuple(sorted(map(order.index, params["axes"])))}
    elif node.kind is Kind.ELEMENTWISE and node.primitive is not primitives.copy:
        order = _commonest_order([x for x in node.operands if x.shape == node.shape], ndim)
    elif node.primitive is primitives.assemble and all(map(_only_slices, params["keys"])):
        order = _commonest_order(node.operands, ndim)
        keys = tuple(_turned(key, order) for key in params["keys"])
        params = {**params, "shape": tuple(node.shape[axis] for axis in order), "keys": keys}
    else:
        return node
    if order == tuple(range(ndim)):
        return node
    operands = [transposed(_with_axes(x, ndim), order) if x.shape else x for x in node.operands]
    return transposed(Node(node.primitive, *operands, **params), [*map(order.index, range(ndim))])


def _commonest_order(operands: Sequence[Node], ndim: int) -> Axes:
    votes = Counter({tuple(range(ndim)): 0})  # the first wins a tie
    for operand in operands:
        try:
            strides = layout_of(operand).strides
        except NotAView:
            votes[tuple(range(ndim))] += operand.size
            continue
        long = [axis for axis, size in enumerate(operand.shape) if size != 1]
        if all(strides[axis] for axis in long):  # a broadcast lies in no order
            # Windows overlap, so two axes may tie; vectors are best filled along the longer.
            by_stride = iter(sorted(long, key=lambda n: (-abs(strides[n]), operand.shape[n])))
            order = tuple(next(by_stride) if axis in long else axis for axis in range(ndim))
            votes[order] += operand.size
    return votes.most_common(1)[0][0]


def _with_axes(node: Node, ndim: int) -> Node:
    shape = (1,) * (ndim - len(node.shape)) + node.shape
    return node if shape == node.shape else Node(primitives.reshape, node, shape=shape)


def _only_slices(key: BasicKey) -> bool:
    return key[-1] is ... and all(isinstance(item, slice) for item in key[:-1])


def _turned(key: BasicKey, order: Axes) -> BasicKey:
    if key == (...,):
        return key
    return *(key[axis] if axis < len(key) - 1 else slice(None) for axis in order), ...
