"""Groups elementwise ops with the reductions around them, so that each group is one loop nest.

The graph is read backwards. A node joins the first step that needs it if their loops agree, and
otherwise starts a step of its own in front of all the others. So steps never depend in a circle,
and a value is computed as late as possible.
"""

from collections import defaultdict
from math import prod
from typing import NamedTuple

from nnkit.graph.layouts import base_of
from nnkit.graph.nodes import Graph, Node
from nnkit.graph.primitives import Axes, Kind, Shape

_TALL = 64
_LARGEST_GROUP = 96  # compile time grows faster than a kernel's length


class Domain(NamedTuple):
    """The loops of a step, without leading axes of size 1, and which of them are reduced."""

    shape: Shape
    axes: Axes = ()

    @property
    def reduced_shape(self) -> Shape:
        return _trimmed(tuple(1 if n in self.axes else size for n, size in enumerate(self.shape)))

    @property
    def is_tall(self) -> bool:
        """Whether it reduces down columns so long that the rows must be taken in memory's order."""
        along = [axis for axis, size in enumerate(self.shape) if size > 1]
        height = prod(self.shape[axis] for axis in self.axes)
        return height > _TALL and along[-1] not in self.axes and self.shape[along[-1]] > _TALL


class Step:
    """A fused group or, if it has no `domain`, one routine. Only `stored` nodes reach memory."""

    __slots__ = ("domain", "nodes", "stored")

    def __init__(self, domain: Domain | None, *nodes: Node) -> None:
        self.domain, self.nodes = domain, list(nodes)
        self.stored = list(nodes)

    @property
    def loaded(self) -> list[Node]:
        """The operands that come from outside."""
        inside = set(self.nodes)
        operands = (operand for node in self.nodes for operand in node.operands)
        return list(dict.fromkeys(operand for operand in operands if operand not in inside))


def fuse(graph: Graph) -> list[Step]:
    origins = _reduction_origins(graph)
    results = set(graph.results)
    steps: list[Step] = []  # last first
    readers: dict[Node, set[int]] = defaultdict(set)
    view_readers: dict[Node, set[int]] = defaultdict(set)
    for node in reversed(graph.nodes):
        if node.kind in (Kind.SOURCE, Kind.VIEW):
            continue
        position = max(readers[node], default=-1)
        domain = None
        if position >= 0 and position not in view_readers[node]:
            domain = _joint_domain(steps[position], node, origins.get(node))
        if domain is None and node.size == 1 and steps and len(steps) - 1 not in view_readers[node]:
            position = len(steps) - 1  # single values go together: a step costs more than they do
            domain = _joint_domain(steps[position], node, None)
        if domain is None:
            position = len(steps)
            steps.append(Step(_own_domain(node)))
        else:
            steps[position].domain = domain
        steps[position].nodes.insert(0, node)
        if node in results or readers[node] != {position}:
            steps[position].stored.insert(0, node)
        for operand in node.operands:
            readers[base_of(operand)].add(position)
            if operand.kind is Kind.VIEW:
                view_readers[base_of(operand)].add(position)
    return steps[::-1]


def _trimmed(shape: Shape) -> Shape:
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape


def _own_domain(node: Node) -> Domain | None:
    if node.kind is Kind.ROUTINE:
        return None
    if node.kind is Kind.ELEMENTWISE:
        return Domain(_trimmed(node.shape))
    shape = _trimmed(node.operands[0].shape)
    dropped = len(node.shape) - len(shape)
    return Domain(shape, tuple(axis - dropped for axis in node.params["axes"]))


def _reduction_origins(graph: Graph) -> dict[Node, Domain]:
    """The domain of each reduction, and of each node that is computed from one at the same size."""
    origins: dict[Node, Domain] = {}
    for node in graph.nodes:
        if node.kind is Kind.REDUCTION and (domain := _own_domain(node)):
            origins[node] = domain
        elif node.kind is Kind.ELEMENTWISE:
            for operand in node.operands:
                if operand in origins and operand.shape == node.shape:
                    origins.setdefault(node, origins[operand])
    return origins


def _joint_domain(step: Step, node: Node, origin: Domain | None) -> Domain | None:
    """The domain that serves both the step and the node, if there is one."""
    domain = step.domain
    if domain is None or node.kind is Kind.ROUTINE or len(step.nodes) >= _LARGEST_GROUP:
        return None
    if node.kind is Kind.ELEMENTWISE and _trimmed(node.shape) in (
        domain.shape,
        domain.reduced_shape,
    ):
        return domain
    # What only follows a reduction stays apart: there, lanes can run across the rows.
    fits = origin is not None and origin.shape == domain.shape and domain.axes in ((), origin.axes)
    # Rows that stream past are seen once, so nothing can follow their reduction in the same step.
    is_followed = node.kind is Kind.ELEMENTWISE or any(node in x.operands for x in step.nodes)
    return origin if fits and origin and not (origin.is_tall and is_followed) else None
