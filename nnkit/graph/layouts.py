"""Where a node's elements lie. Views cost nothing: they are strides over another node's buffer."""

from collections.abc import Sequence
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nnkit.graph import primitives
from nnkit.graph.ir import Node
from nnkit.graph.primitives import Kind, Primitive, Shape

_ORIGIN = np.zeros(1, np.uint8)


class NotAView(Exception):
    """A reshape that no strides can express."""


class Layout(NamedTuple):
    """Elements of the buffer of `base`. The offset and strides count elements."""

    base: Node
    offset: int
    shape: Shape
    strides: tuple[int, ...]

    def viewed(self, primitive: Primitive, **params: Any) -> "Layout":
        """Lets NumPy work out the strides, so that no view is defined twice."""
        phantom = self._phantom()
        if primitive is not primitives.reshape:
            view = primitive.run(np, phantom, **params)
        else:
            try:
                view = phantom.reshape(params["shape"], copy=False)
            except ValueError:
                raise NotAView from None
        shift = view.ctypes.data - _ORIGIN.ctypes.data
        return Layout(self.base, self.offset + shift, view.shape, view.strides)

    def at(self, index: Sequence[int]) -> "Layout":
        """Indexed along the first axes. There is one of these for every turn of a loop."""
        shift, count = sum(map(mul, index, self.strides)), len(index)
        return Layout(self.base, self.offset + shift, self.shape[count:], self.strides[count:])

    def is_contiguous(self) -> bool:
        return bool(self._phantom().flags.c_contiguous)

    def _phantom(self) -> Any:
        """An array of bytes with these strides. It points at no memory and must never be read."""
        return as_strided(_ORIGIN, self.shape, self.strides, writeable=False)

    def over(self, shape: Shape) -> "Layout":
        """Broadcast to `shape`, with stride 0 along every axis where it stays the same."""
        own = [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        strides = ([0] * len(shape) + own)[len(own) :]
        return self._replace(shape=shape, strides=tuple(strides))


def base_of(node: Node) -> Node:
    return node.base or node


def views_on_base(node: Node) -> tuple[Node, list[Node]]:
    """Its base, and the views that lead from there to it."""
    views = []
    while node.kind is Kind.VIEW:
        views.append(node)
        node = node.operands[0]
    return node, views[::-1]


def layout_of(node: Node) -> Layout:
    views = []
    while node.kind is Kind.VIEW and node.layout is None:
        views.append(node)
        node = node.operands[0]
    layout: Layout = node.layout or _own_layout(node)
    for view in reversed(views):
        layout = view.layout = layout.viewed(view.primitive, **view.params)
    return layout


def _own_layout(node: Node) -> Layout:
    strides = [1] * len(node.shape)
    for axis in reversed(range(len(strides) - 1)):
        strides[axis] = strides[axis + 1] * node.shape[axis + 1]
    return Layout(node, 0, node.shape, node.params.get("strides") or tuple(strides))


def is_view(node: Node) -> bool:
    """Whether strides can express it."""
    try:
        layout_of(node)
    except NotAView:
        return False
    return True
