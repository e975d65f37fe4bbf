"""Reverse-mode differentiation. Rules are tensor ops, so it nests and it traces."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from nnkit.core.conversion import cast, widen
from nnkit.core.modes import modes, recording, watched_by
from nnkit.core.storage import Source, TensorBase
from nnkit.core.tape import Edge, Patch, Record, Share, source_of
from nnkit.core.views import add_patches, reshape_to
from nnkit.errors import GradientError
from nnkit.graph.dtypes import working_dtype
from nnkit.graph.primitives import Shape

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor
    from nnkit.ops.row_sparse import Rows

_time = attrgetter("time")
_WHOLE_OR_SLICE = (TensorBase, Patch)


def history(y: Tensor) -> tuple[list[Record], list[Any]]:
    """The records that led to `y`, oldest first, and the tensors that they start from."""
    records, leaves, reached = [], [], set()
    pending: list[Source] = [source_of(y)]
    while pending:
        source = pending.pop()
        if id(source) not in reached:
            reached.add(id(source))
            if isinstance(source, Record):
                records.append(source)
                for edge in source.edges[::-1]:
                    pending.append(edge[1])
            else:
                leaves.append(source)
    records.sort(key=_time)
    return records, leaves


def propagate(
    y: Tensor,
    upstream: Tensor,
    records: list[Record],
    wanted: Collection[int],
    create_graph: bool,
    retain_graph: bool,
    rows: dict[int, list[Rows]] | None = None,
) -> dict[int, Tensor]:
    """The gradients of the sources whose ids are `wanted`, by id. No others are computed.

    If `rows` is given, a leaf whose shares are all rows gets them there instead.
    """
    useful, steps = set(wanted), []
    for record in records:
        if record.obstacle is not None and id(record) not in wanted:
            raise GradientError(record.obstacle)
        edges = []
        for edge in record.edges:
            if id(edge[1]) in useful:
                edges.append(edge)
        if edges:
            edges.sort()  # by position: a tensor that is passed twice sums alike, however it ran
            useful.add(id(record))
            steps.append((record, edges))

    sums = _Sums(id(source_of(y)), upstream, rows)
    was_recording, modes.recording = modes.recording, create_graph
    try:
        for record, edges in reversed(steps):
            gradient = sums.total(id(record))
            if id(record) not in wanted:
                del sums.dense[id(record)]
            if record.restore is not None:
                record.restore()
            shares = (
                _pull_watched(record, gradient, edges)
                if modes.watchers
                else record.pull(gradient, edges)
            )
            for edge, share in zip(edges, shares):  # noqa: B905 (one each, and `strict` is slow)
                sums.add(edge, share)
            if not retain_graph:
                record.release()
        for key in list(sums.unfinished):
            sums.total(key)
    finally:
        modes.recording = was_recording
    return sums.dense


class _Sums:
    """Each source's gradient so far. The gradients of slices wait, to be added in one pass."""

    __slots__ = ("dense", "rows", "unfinished", "waiting")

    def __init__(self, key: int, gradient: Tensor, rows: dict[int, list[Rows]] | None) -> None:
        self.dense, self.rows = {key: gradient}, rows
        self.unfinished: dict[int, tuple[Edge, list[Patch]]] = {}
        self.waiting: dict[int, int] = {}  # how many elements each source's patches hold

    def add(self, edge: Edge, share: Share) -> None:
        _, source, shape, dtype = edge
        key = id(source)
        if not isinstance(share, _WHOLE_OR_SLICE):
            self._add_rows(edge, share)
            return
        if self.rows and key in self.rows:
            for rows in self.rows.pop(key):
                self.add(edge, rows.dense())
        if isinstance(share, Patch):
            self._add_patch(edge, share)
            return
        if share._data.shape != shape:
            share = _unbroadcast(share, shape)
        if key not in self.dense:
            self.dense[key] = cast(share, dtype)
        elif dtype.itemsize > 2:
            self.dense[key] = self.dense[key] + cast(share, dtype)
        else:  # in 16 bits, a sum of ones would stop at 256
            self.dense[key] = widen(self.dense[key]) + widen(share)
            self.unfinished.setdefault(key, (edge, []))

    def _add_rows(self, edge: Edge, rows: Rows) -> None:
        key = id(edge[1])
        is_begun = key in self.dense or key in self.unfinished
        if self.rows is None or is_begun or isinstance(edge[1], Record):
            self.add(edge, rows.dense())
        else:
            self.rows.setdefault(key, []).append(rows)

    def _add_patch(self, edge: Edge, patch: Patch) -> None:
        key = id(edge[1])
        self.unfinished.setdefault(key, (edge, []))[1].append(patch)
        self.waiting[key] = self.waiting.get(key, 0) + patch.values.size
        if self.waiting[key] > 2 * prod(edge[2]):  # overlapping slices must not pile up
            self._apply_patches(key)

    def _apply_patches(self, key: int) -> None:
        (_, _, shape, dtype), patches = self.unfinished[key]
        whole = [Patch(self.dense[key], (...,))] if key in self.dense else []
        parts = [Patch(cast(values, working_dtype(dtype)), at) for values, at in whole + patches]
        self.dense[key] = add_patches(shape, parts)
        patches.clear()
        del self.waiting[key]

    def total(self, key: int) -> Tensor:
        if key in self.waiting:
            self._apply_patches(key)
        if key in self.unfinished:
            self.dense[key] = cast(self.dense[key], self.unfinished.pop(key)[0][3])
        return self.dense[key]


def _unbroadcast(gradient: Tensor, shape: Shape) -> Tensor:
    broadcast = gradient.shape
    padded = (1,) * (len(broadcast) - len(shape)) + shape
    axes = tuple([axis for axis, size in enumerate(padded) if size != broadcast[axis]])
    summed = gradient.sum(axes, keepdims=True)
    return summed if len(padded) == len(shape) else reshape_to(summed, shape)


def _pull_watched(record: Record, gradient: Tensor, edges: list[Edge]) -> Sequence[Share]:
    watchers = modes.watchers
    with watched_by():
        shares = record.pull(gradient, edges)
        with recording(False):
            for watcher in watchers:
                watcher.pulled(record, gradient, [x for x in shares if isinstance(x, TensorBase)])
    return shares
