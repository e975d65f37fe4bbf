"""Reads and writes by checked indices, along the middle one of three axes; and what is built on it."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from nnkit.autograd.dispatch import apply
from nnkit.autograd.fusing import fused
from nnkit.autograd.operands import TensorLike, as_tensor, cast, unify, widen
from nnkit.autograd.ops.bounds import checked_indices
from nnkit.autograd.ops.creation import arange, zeros, zeros_like
from nnkit.autograd.ops.logic import where
from nnkit.autograd.ops.shapes import as_axes, broadcast_to, reshape_to
from nnkit.autograd.records import Op
from nnkit.errors import DTypeError, ShapeError
from nnkit.graph import primitives
from nnkit.graph.dtypes import BOOL, INT64
from nnkit.graph.primitives import Shape

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    return apply(_take, table, indices)


def add_rows(rows: Tensor, indices: Tensor, size: int) -> Tensor:
    return apply(_scatter_add, widen(rows) if rows.is_floating else rows, indices, size=size)


def put_rows(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return apply(_put, x, indices, rows) if rows.size else reshape_to(x, x.shape)


def _of_rows_that_stayed(g: Tensor, y: Tensor, operand_shape: Shape) -> Tensor:
    """Of rows that were put at the same index, only the last is in the result."""
    outer, count, width = operand_shape
    table = reshape_to(g, (outer, g.size // (outer * width), width))
    turns = reshape_to(arange(count, device=g.device), (1, count, 1))
    last = put_rows(zeros((1, table.shape[1], 1), INT64, g.device), y, turns)
    return where(take_rows(last, y) == turns, take_rows(table, y), 0)


_take = Op(primitives.take, lambda g, y, operand_shape: add_rows(g, y, operand_shape[1]), None)
_scatter_add = Op(primitives.scatter_add, lambda g, y: take_rows(g, y), None)
_put = Op(primitives.put, lambda g, y, z: put_rows(g, y, zeros_like(z)), None, _of_rows_that_stayed)


def flat_positions(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Row-major positions in `x`: the checked `indices` along `axis`, and in place elsewhere."""
    others = zip(x.shape, indices.shape, strict=False)
    if x.ndim != indices.ndim or any(
        n != axis and 1 not in s and s[0] != s[1] for n, s in enumerate(others)
    ):
        raise ShapeError(f"indices of shape {indices.shape} do not fit {x.shape} along axis {axis}")
    inner = prod(x.shape[axis + 1 :])
    starts = reshape_to(
        arange(prod(x.shape[:axis]), device=x.device), (*x.shape[:axis], *[1] * (x.ndim - axis))
    )
    positions = starts * x.shape[axis] + indices
    if inner == 1:
        return positions
    return positions * inner + reshape_to(arange(inner, device=x.device), x.shape[axis + 1 :])


@fused
def take_checked(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take_along_axis`, for indices that are known to be in range."""
    positions = flat_positions(x, indices, axis)
    taken = take_rows(reshape_to(x, (1, x.size, 1)), reshape_to(positions, (positions.size,)))
    return reshape_to(taken, positions.shape)


@fused
def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """Picks from each line along `axis` by its own indices. The other axes broadcast."""
    x = as_tensor(x)
    (axis,) = as_axes(axis, x.ndim)
    return take_checked(
        x, checked_indices(as_tensor(indices, x), x.shape[axis], f"axis {axis}"), axis
    )


@fused
def scatter_add(x: TensorLike, indices: TensorLike, values: TensorLike, axis: int = -1) -> Tensor:
    """`x`, with each value added where `take_along_axis` would read it. Repeated indices add up."""
    x, values = unify(x, values)
    if x.dtype == BOOL:
        raise DTypeError("scatter_add expects numbers, got bool; convert with .to")
    (axis,) = as_axes(axis, x.ndim)
    indices = checked_indices(as_tensor(indices, x), x.shape[axis], f"axis {axis}")
    positions = flat_positions(x, indices, axis)
    rows = reshape_to(broadcast_to(values, positions.shape), (1, positions.size, 1))
    sums = add_rows(rows, reshape_to(positions, (positions.size,)), x.size)
    return cast(x + reshape_to(sums, x.shape), x.dtype)
