"""Joins the tape inside a region to the one outside, through a node with several results."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnkit.autograd.tensor import Tensor
from nnkit.core.backpropagation import history, propagate
from nnkit.core.modes import modes
from nnkit.core.regions import Region
from nnkit.core.storage import Source
from nnkit.core.tape import CustomTapeNode, Edge, TapeNode, edges_of, source_of
from nnkit.graph.dtypes import FLOAT32
from nnkit.graph.primitives import Shape

Cotangents: TypeAlias = dict[int, Tensor]  # of some results, by position

_NOTHING = np.zeros((), FLOAT32)


def _root(outputs: Sequence[Tensor], cotangents: Sequence[Tensor] = ()) -> Tensor:
    def vjp(node: TapeNode, _: Tensor, wanted: Sequence[int]) -> list[Tensor]:
        return [cotangents[n] for n in wanted]

    return Tensor.wrap(_NOTHING, CustomTapeNode("results", None, vjp, edges_of(outputs), (), None))


def pull_back(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor], sources: Sequence[Source], since: int
) -> list[Tensor | None]:
    """The gradients of the sources, through the tape nodes from that time on, which it keeps."""
    root, keys = _root(outputs, cotangents), [*map(id, sources)]
    found = propagate(root, root, history(root, since)[0], keys, modes.grad_enabled, True)
    return [*map(found.get, keys)]


def apart(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[tuple[TapeNode, list[Edge]]]]:
    """The same values, at which a backward pass stops until each node is given its edges."""
    twins, links = list(tensors), []
    for n, x in enumerate(tensors):
        if x._tracked and modes.grad_enabled:
            node: TapeNode = CustomTapeNode("an argument", None, _unchanged, (), (), None)
            twins[n] = Tensor.wrap(x._data, node)
            links.append((node, edges_of([x])))
    return twins, links


def _unchanged(_: TapeNode, gradient: Tensor, __: object) -> list[Tensor]:
    return [gradient]


class Reach(NamedTuple):
    """Where an output's gradient leaves the tape nodes from some time on."""

    edges: dict[int, Edge]  # by the identity of their sources
    obstacle: str | None

    @classmethod
    def of(cls, output: Tensor, since: int) -> "Reach":
        if not output._tracked:
            return cls({}, None)
        nodes, ends = history(_root([output]), since)
        keys = set(map(id, ends))
        edges = {id(edge[1]): edge for node in nodes for edge in node.edges if id(edge[1]) in keys}
        return cls(edges, next((x.obstacle for x in nodes if x.obstacle), None))


class _Bundle(Tensor):
    """The gradients of a node's results, on their way to it as one."""

    __slots__ = ("parts",)
    parts: Cotangents

    @classmethod
    def of(cls, parts: Cotangents) -> "_Bundle":
        bundle = cls._holding(_NOTHING)
        bundle.parts = parts
        return bundle

    def __add__(self, other: Any) -> "_Bundle":
        return _Bundle.of(self.parts | other.parts)


def joined(
    region: Region,
    results: Sequence[Tensor],
    reaches: Sequence[Reach],
    fed: Mapping[int, Tensor],
    vjp: Callable[[Cotangents, list[Edge]], Sequence[Tensor]],
) -> list[Tensor]:
    """The region's results, with their gradients going where those of its outputs do.

    `fed` has the tensor behind each stand-in, by identity. `vjp` is asked for some of the edges.
    """

    def outside(edge: Edge) -> tuple[Source, Shape] | None:
        if (tensor := fed.get(id(edge[1]))) is not None:
            return (source_of(tensor), tensor.shape) if tensor._tracked else None
        return None if region.holds(edge[1]) else (edge[1], edge[2])

    def backward(edges: list[Edge], _: TapeNode, bundle: Any, wanted: Sequence[int]) -> Any:
        return vjp(bundle.parts, [edges[n] for n in wanted])

    # Results that reach different tensors stay apart: one that is unused must give them no zeros.
    groups: dict[object, list[int]] = defaultdict(list)
    for position, reach in enumerate(reaches if modes.grad_enabled else ()):
        keys = frozenset(key for key, edge in reach.edges.items() if outside(edge))
        if keys or reach.obstacle:
            groups[keys, reach.obstacle].append(position)
    tensors = list(results)
    for positions in groups.values():
        edges, obstacle = reaches[positions[0]]
        ends = [(edge, end) for edge in edges.values() if (end := outside(edge))]
        outer = [(n, *end, edge[3]) for n, (edge, end) in enumerate(ends)]
        node = CustomTapeNode(
            region.name, None, partial(backward, [x for x, _ in ends]), outer, (), None
        )
        node.obstacle = obstacle
        for n in positions:
            pick = CustomTapeNode(
                region.name, None, partial(_bundled, n), [(0, node, (), FLOAT32)], (), None
            )
            tensors[n] = Tensor.wrap(results[n]._data, pick)
    return tensors


def _bundled(position: int, _: TapeNode, gradient: Tensor, __: object) -> list[Tensor]:
    return [_Bundle.of({position: gradient})]
