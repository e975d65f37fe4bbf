"""Backpropagation over the tape. Gradient rules are tensor ops, so it nests and it traces."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from nnkit.core.conversion import cast, widen
from nnkit.core.modes import modes, set_grad_enabled, watched_by
from nnkit.core.storage import Source, TensorBase
from nnkit.core.tape import Cotangent, Edge, SliceGradient, TapeNode, source_of
from nnkit.core.views import add_slices, reshape_unchecked
from nnkit.errors import GradientError
from nnkit.graph.dtypes import working_dtype
from nnkit.graph.primitives import Shape, broadcast_axes
from nnkit.graph.sizes import is_symbolic, same_shape

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor
    from nnkit.ops.row_sparse import RowSparseGradient

_time = attrgetter("time")
_MOST_SYMBOLIC_SLICES = 32  # a guard on their sizes would cost a trace
_WHOLE_OR_SLICE = (TensorBase, SliceGradient)


def history(y: Tensor, since: int = 0) -> tuple[list[TapeNode], list[Any]]:
    """The tape nodes that led to `y`, oldest first, and the tensors that they start from.

    A node from before that time counts among the latter.
    """
    nodes, leaves, reached = [], [], set()
    pending: list[Source] = [source_of(y)]
    while pending:
        source = pending.pop()
        if id(source) not in reached:
            reached.add(id(source))
            if isinstance(source, TapeNode) and source.time >= since:
                nodes.append(source)
                for edge in source.edges[::-1]:
                    pending.append(edge[1])
            else:
                leaves.append(source)
    nodes.sort(key=_time)
    return nodes, leaves


def propagate(
    y: Tensor,
    upstream: Tensor,
    nodes: list[TapeNode],
    wanted: Collection[int],
    create_graph: bool,
    retain_graph: bool,
    rows: dict[int, list[RowSparseGradient]] | None = None,
) -> dict[int, Tensor]:
    """The gradients of the sources whose ids are `wanted`, by id. No others are computed.

    Row-sparse gradients of leaves are returned in `rows`, if that is given.
    """
    useful, steps = set(wanted), []
    for node in nodes:
        if node.obstacle is not None and id(node) not in wanted:
            raise GradientError(node.obstacle)
        edges = []
        for edge in node.edges:
            if id(edge[1]) in useful:
                edges.append(edge)
        if edges:
            edges.sort()  # by position: a tensor that is passed twice sums alike, however it ran
            useful.add(id(node))
            steps.append((node, edges))

    sums = _Sums(id(source_of(y)), upstream, rows)
    was_enabled, modes.grad_enabled = modes.grad_enabled, create_graph
    try:
        for node, edges in reversed(steps):
            gradient = sums.total(id(node))
            if id(node) not in wanted:
                del sums.dense[id(node)]
            if node.restore is not None:
                node.restore()
            cotangents = (
                _watched_vjp(node, gradient, edges) if modes.watchers else node.vjp(gradient, edges)
            )
            for edge, cotangent in zip(edges, cotangents):  # noqa: B905 (one each, and `strict` is slow)
                sums.add(edge, cotangent)
            if not retain_graph:
                node.release()
        for key in list(sums.unfinished):
            sums.total(key)
    finally:
        modes.grad_enabled = was_enabled
    return sums.dense


class _Sums:
    """Each source's gradient so far. The gradients of slices wait, to be added in one pass."""

    __slots__ = ("dense", "rows", "unfinished", "waiting")

    def __init__(
        self, key: int, gradient: Tensor, rows: dict[int, list[RowSparseGradient]] | None
    ) -> None:
        self.dense, self.rows = {key: gradient}, rows
        self.unfinished: dict[int, tuple[Edge, list[SliceGradient]]] = {}
        self.waiting: dict[int, int] = {}  # how many elements each source's slices hold

    def add(self, edge: Edge, cotangent: Cotangent) -> None:
        _, source, shape, dtype = edge
        key = id(source)
        if not isinstance(cotangent, _WHOLE_OR_SLICE):
            self._add_rows(edge, cotangent)
            return
        if self.rows and key in self.rows:
            for rows in self.rows.pop(key):
                self.add(edge, rows.dense())
        if isinstance(cotangent, SliceGradient):
            self._add_slice(edge, cotangent)
            return
        own = cotangent._data.shape
        if own != shape if modes.trace is None else not same_shape(own, shape):
            cotangent = _unbroadcast(cotangent, shape)
        if key not in self.dense:
            self.dense[key] = cast(cotangent, dtype)
        elif dtype.itemsize > 2:
            self.dense[key] = self.dense[key] + cast(cotangent, dtype)
        else:  # in 16 bits, a sum of ones would stop at 256
            self.dense[key] = widen(self.dense[key]) + widen(cotangent)
            self.unfinished.setdefault(key, (edge, []))

    def _add_rows(self, edge: Edge, rows: RowSparseGradient) -> None:
        key = id(edge[1])
        is_begun = key in self.dense or key in self.unfinished
        if self.rows is None or is_begun or isinstance(edge[1], TapeNode):
            self.add(edge, rows.dense())
        else:
            self.rows.setdefault(key, []).append(rows)

    def _add_slice(self, edge: Edge, piece: SliceGradient) -> None:
        key = id(edge[1])
        (slices := self.unfinished.setdefault(key, (edge, []))[1]).append(piece)
        self.waiting[key] = self.waiting.get(key, 0) + piece.values.size
        excess = self.waiting[key] - 2 * prod(edge[2])  # overlapping slices must not pile up
        if len(slices) >= _MOST_SYMBOLIC_SLICES if is_symbolic(excess) else excess > 0:
            self._apply_slices(key)

    def _apply_slices(self, key: int) -> None:
        (_, _, shape, dtype), slices = self.unfinished[key]
        whole = [SliceGradient(self.dense[key], (...,))] if key in self.dense else []
        parts = [
            SliceGradient(cast(values, working_dtype(dtype)), at) for values, at in whole + slices
        ]
        self.dense[key] = add_slices(shape, parts)
        slices.clear()
        del self.waiting[key]

    def total(self, key: int) -> Tensor:
        if key in self.waiting:
            self._apply_slices(key)
        if key in self.unfinished:
            self.dense[key] = cast(self.dense[key], self.unfinished.pop(key)[0][3])
        return self.dense[key]


def _unbroadcast(gradient: Tensor, shape: Shape) -> Tensor:
    summed = gradient.sum(broadcast_axes(shape, gradient.shape), keepdims=True)
    return summed if summed.ndim == len(shape) else reshape_unchecked(summed, shape)


def _watched_vjp(node: TapeNode, gradient: Tensor, edges: list[Edge]) -> Sequence[Cotangent]:
    watchers = modes.watchers
    with watched_by():
        cotangents = node.vjp(gradient, edges)
        with set_grad_enabled(False):
            for watcher in watchers:
                watcher.differentiated(
                    node, gradient, [x for x in cotangents if isinstance(x, TensorBase)]
                )
    return cotangents
