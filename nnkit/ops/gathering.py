"""Reads and writes by index, along the middle one of three axes; and what is built on that."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from nnkit.core.composite import composite
from nnkit.core.conversion import cast, widen
from nnkit.core.dispatch import apply
from nnkit.core.promotion import TensorLike, as_tensor, unify
from nnkit.core.tape import Op
from nnkit.core.views import basic_slice, reshape_unchecked
from nnkit.errors import DTypeError, ShapeError
from nnkit.graph import primitives
from nnkit.graph.dtypes import BOOL, INT64
from nnkit.graph.ir import Node
from nnkit.graph.layouts import is_view, layout_of
from nnkit.graph.primitives import BasicKey, Shape, broadcast_shapes
from nnkit.graph.sizes import identical, same_shape
from nnkit.ops.bounds import checked_indices
from nnkit.ops.creation import arange, blank, positions_in, zeros, zeros_like
from nnkit.ops.logic import where
from nnkit.ops.shapes import as_axes, broadcast_to, flatten

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    return apply(_take, table, indices)


def add_rows(rows: Tensor, indices: Tensor, size: int) -> Tensor:
    return apply(_scatter_add, widen(rows) if rows.is_floating else rows, indices, size=size)


def put_rows(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return apply(_put, x, indices, rows) if rows.size else reshape_unchecked(x, x.shape)


def _of_rows_that_stayed(g: Tensor, y: Tensor, operand_shape: Shape) -> Tensor:
    """Of rows that were put at the same index, only the last is in the result."""
    outer, count, width = operand_shape
    table = reshape_unchecked(g, (outer, g.size // (outer * width), width))
    turns = reshape_unchecked(arange(count, device=g.device), (1, count, 1))
    last = put_rows(zeros((1, table.shape[1], 1), INT64, g.device), y, turns)
    return where(take_rows(last, y) == turns, take_rows(table, y), 0)


_take = Op(primitives.take, lambda g, y, operand_shape: add_rows(g, y, operand_shape[1]), None)
_scatter_add = Op(primitives.scatter_add, lambda g, y: take_rows(g, y), None)
_put = Op(primitives.put, lambda g, y, z: put_rows(g, y, zeros_like(z)), None, _of_rows_that_stayed)


def _is_even_after(indices: Tensor, axis: int) -> bool:
    """Whether they are only broadcast along the later axes, and so pick whole rows."""
    data = indices._data
    strides = (
        (layout_of(data).strides if is_view(data) else (1,) * indices.ndim)
        if type(data) is Node
        else data.strides
    )
    later = zip(indices.shape[axis + 1 :], strides[axis + 1 :], strict=True)
    return all(identical(size, 1) or (identical(stride, 0) and size > 0) for size, stride in later)


def _as_lines(shape: Shape, indices: Tensor, axis: int) -> tuple[Shape, Tensor, Shape]:
    """A table's three axes, and indices into its middle one, for picking from `shape` along `axis`.

    Last comes the shape of what is picked.
    """
    before, after = shape[:axis], shape[axis + 1 :]
    if len(shape) != indices.ndim:
        raise ShapeError(f"expected indices with as many axes as {shape}, got {indices.shape}")
    picked = broadcast_shapes((*before, 1, *after), indices.shape)
    fits = same_shape((*picked[:axis], *picked[axis + 1 :]), before + after)
    if fits and _is_even_after(indices, axis):
        rows = basic_slice(indices, (*[slice(None)] * (axis + 1), *[0] * len(after), ...))
        if not all(identical(size, 1) for size in rows.shape[:-1]):
            rows = broadcast_to(rows, picked[: axis + 1])
            return (prod(before), shape[axis], prod(after)), flatten(rows, 0, -2), picked
        return (prod(before), shape[axis], prod(after)), flatten(rows), picked
    corners = positions_in(blank(before, indices.device)) * shape[axis]
    rows = reshape_unchecked(corners, (*before, *[1] * (len(after) + 1))) + indices
    rows = where(indices < 0, rows + shape[axis], rows)
    positions = rows * prod(after) + positions_in(blank(after, indices.device))
    return (1, prod(shape), 1), reshape_unchecked(positions, (positions.size,)), picked


@composite
def take_checked(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take_along_axis`, for indices that are known to be in range."""
    table, lines, picked = _as_lines(x.shape, indices, axis)
    return reshape_unchecked(take_rows(reshape_unchecked(x, table), lines), picked)


def add_along(shape: Shape, indices: Tensor, values: Tensor, axis: int) -> Tensor:
    """The adjoint of `take_checked`, in float32 or wider."""
    (outer, size, width), lines, picked = _as_lines(shape, indices, axis)
    rows = reshape_unchecked(broadcast_to(values, picked), (outer, lines.shape[-1], width))
    return reshape_unchecked(add_rows(rows, lines, size), shape)


def _covered(shape: Shape, indices: Tensor, axis: int | None) -> BasicKey:
    """The leading part of `shape` that is as large as the indices, and all of it along `axis`."""
    sizes = [None if n == axis else size for n, size in enumerate(indices.shape)]
    if len(shape) != indices.ndim or any((n or 0) > m for n, m in zip(sizes, shape, strict=True)):
        raise ShapeError(f"indices of shape {indices.shape} do not fit within shape {shape}")
    return *map(slice, sizes), ...


@composite
def take_along_axis(
    x: TensorLike, indices: TensorLike, axis: int = -1, *, broadcast: bool = True
) -> Tensor:
    """Picks from each line along `axis` by its own indices. The other axes broadcast, as in NumPy.

    With `broadcast=False` it is PyTorch's `gather`: the result has the shape of the indices, which
    may cover just the first lines.
    """
    x = as_tensor(x)
    (axis,) = as_axes(axis, x.ndim)
    indices = checked_indices(as_tensor(indices, x), x.shape[axis], f"axis {axis}")
    x = x if broadcast else basic_slice(x, _covered(x.shape, indices, axis))
    return take_checked(x, indices, axis)


@composite
def scatter_add(
    x: TensorLike,
    indices: TensorLike,
    values: TensorLike,
    axis: int = -1,
    *,
    broadcast: bool = True,
) -> Tensor:
    """`x`, with each value added where `take_along_axis` would read it. Repeated indices add up.

    With `broadcast=False` it is PyTorch's: each index adds the one value at its own position.
    """
    x, values = unify(x, values)
    if x.dtype == BOOL:
        raise DTypeError("scatter_add expects numbers, got bool; convert with .to")
    (axis,) = as_axes(axis, x.ndim)
    indices = checked_indices(as_tensor(indices, x), x.shape[axis], f"axis {axis}")
    if broadcast:
        return cast(x + add_along(x.shape, indices, values, axis), x.dtype)
    part = basic_slice(x, _covered(x.shape, indices, axis)).shape
    sums = add_along(
        part, indices, basic_slice(values, _covered(values.shape, indices, None)), axis
    )
    margins = [(0, whole - size) for whole, size in zip(x.shape, part, strict=True)]
    return cast(x + (sums if part == x.shape else sums.pad(margins)), x.dtype)
