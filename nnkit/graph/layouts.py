"""Where a node's elements lie. Views cost nothing: they are strides over another node's buffer."""

from typing import Any, NamedTuple

from nnkit.graph import primitives
from nnkit.graph.ir import Node
from nnkit.graph.primitives import Kind, NotAView, Shape, contiguous_strides
from nnkit.graph.sizes import identical


class Layout(NamedTuple):
    """Elements of the buffer of `base`. The offset and strides count elements."""

    base: Node
    offset: int
    shape: Shape
    strides: tuple[int, ...]

    def viewed(self, view: Any, **params: Any) -> "Layout":
        shift, shape, strides = view.restride(self.shape, self.strides, **params)
        return Layout(self.base, self.offset + shift, shape, strides)

    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return 0 in self.shape or all(identical(x, y) or identical(n, 1) for n, x, y in axes)

    def over(self, shape: Shape) -> "Layout":
        return self.viewed(primitives.broadcast_to, shape=shape)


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
    while node.layout is None and node.kind is Kind.VIEW:
        views.append(node)
        node = node.operands[0]
    layout: Layout = node.layout or _own_layout(node)
    for view in reversed(views):
        layout = view.layout = layout.viewed(view.primitive, **view.params)
    return layout


def _own_layout(node: Node) -> Layout:
    return Layout(node, 0, node.shape, node.params.get("strides") or contiguous_strides(node.shape))


def is_view(node: Node) -> bool:
    """Whether strides can express it."""
    try:
        layout_of(node)
    except NotAView:
        return False
    return True
