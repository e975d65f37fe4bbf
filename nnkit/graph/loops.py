"""A fused group as loops over strided memory, with as few loops as its operands allow."""

from collections.abc import Sequence
from typing import NamedTuple

from nnkit.graph.layouts import Layout
from nnkit.graph.steps import Domain


class Loop(NamedTuple):
    size: int
    reduced: bool
    strides: tuple[int, ...]  # one for each operand


def loops_over(domain: Domain, layouts: Sequence[Layout]) -> list[Loop]:
    """At least one loop, in the order of the axes. Two axes merge if no operand can tell."""
    spread = [layout.over(domain.shape).strides for layout in layouts]
    loops: list[Loop] = []
    for axis, size in enumerate(domain.shape):
        if size == 1:
            continue
        loop = Loop(size, axis in domain.axes, tuple(strides[axis] for strides in spread))
        spans = tuple(stride * size for stride in loop.strides)
        if loops and loops[-1].reduced == loop.reduced and loops[-1].strides == spans:
            loop = loop._replace(size=loops.pop().size * size)
        loops.append(loop)
    return loops or [Loop(1, False, (0,) * len(layouts))]
