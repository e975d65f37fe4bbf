"""Operations that repeat elements, and that follow the diagonals of a matrix."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from nnkit.core.composite import composite
from nnkit.core.conversion import cast
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.core.views import copied, reshape_unchecked
from nnkit.errors import ArgumentError, ShapeError
from nnkit.graph.dtypes import BOOL, INT64, DType, DTypeLike, as_dtype
from nnkit.graph.primitives import Shape
from nnkit.graph.sizes import maximum, minimum
from nnkit.ops.creation import arange, blank, ones
from nnkit.ops.gathering import add_rows, take_rows
from nnkit.ops.indexing import index
from nnkit.ops.logic import where
from nnkit.ops.shapes import Ints, as_axes, as_int, as_shape, broadcast_to, flatten, moveaxis

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

_UNSTATED: Any = object()


def _spread(x: Tensor, spaced: Shape, full: Shape, merged: Shape) -> Tensor:
    return reshape_unchecked(copied(broadcast_to(reshape_unchecked(x, spaced), full)), merged)


@composite
def repeat(x: TensorLike, repeats: Ints, axis: int | None = None) -> Tensor:
    """Repeats each element in place, one number of times or each its own. With no axis, flat."""
    x = as_tensor(x) if axis is not None else flatten(x)
    (axis,), counts = as_axes(axis or 0, x.ndim), as_shape(repeats)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if len(counts) == 1:
        spaced, full = ((*before, length, count, *after) for count in (1, counts[0]))
        return _spread(x, spaced, full, (*before, length * counts[0], *after))
    if len(counts) != length:
        raise ShapeError(f"expected one count, or {length}; got {len(counts)}")
    return index(x, (*[slice(None)] * axis, np.repeat(np.arange(length), counts)))


def repeat_method(x: Tensor, repeats: Ints, *more: int, axis: int | None = _UNSTATED) -> Tensor:
    """`nn.repeat`. The axis must be named, since PyTorch's method of this name is `tile`."""
    if more or axis is _UNSTATED:
        raise ArgumentError(
            "t.repeat repeats each element in NumPy and the whole tensor in PyTorch; "
            "write either t.repeat(2, axis=None), with an axis if you like, or t.tile(2)"
        )
    return repeat(x, repeats, axis)


@composite
def tile(x: TensorLike, *reps: Ints) -> Tensor:
    """Repeats the whole tensor along its last axes, or along new ones in front."""
    x, counts = as_tensor(x), as_shape(reps)
    ndim = max(x.ndim, len(counts))
    pairs = list(
        zip((1,) * (ndim - len(counts)) + counts, (1,) * (ndim - x.ndim) + x.shape, strict=True)
    )
    spaced = tuple(size for _, length in pairs for size in (1, length))
    full = tuple(size for both in pairs for size in both)
    return _spread(x, spaced, full, tuple(count * length for count, length in pairs))


def _diagonals(x: Tensor) -> Tensor:
    """How far above the main diagonal each element of a matrix lies."""
    if x.ndim < 2:
        raise ShapeError(f"expected a matrix or a stack of them, got shape {x.shape}")
    dtype = "int32" if all(size < 2**31 for size in x.shape[-2:]) else "int64"  # narrower is faster
    rows, columns = (arange(size, dtype=dtype, device=x.device) for size in x.shape[-2:])
    return columns - rows[:, None]


@composite
def tril(x: TensorLike, k: int = 0) -> Tensor:
    """Zeroes what lies above the `k`-th diagonal of the last two axes."""
    x = as_tensor(x)
    return where(_diagonals(x) <= k, x, False)


@composite
def triu(x: TensorLike, k: int = 0) -> Tensor:
    """Zeroes what lies below the `k`-th diagonal of the last two axes."""
    x = as_tensor(x)
    return where(_diagonals(x) >= k, x, False)


@composite
def diagonal(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements `offset` above the diagonal of two axes, which give way to a new last axis."""
    x, offset = as_tensor(x), as_int(offset)
    low, high = as_axes((axis1, axis2), x.ndim)
    if low > high:
        low, high, offset = high, low, -offset
    # The axes stay where they are, since moving them would copy all of `x`.
    before, after = x.shape[:low], x.shape[high + 1 :]
    rows, *between, columns = x.shape[low : high + 1]
    top, left = (0, offset) if offset >= 0 else (-offset, 0)
    count, span = maximum(minimum(rows - top, columns - left), 0), prod(between) * columns
    positions = arange(count, device=x.device) * (span + 1) + (top * span + left)
    if between:
        positions = flatten(arange(prod(between), device=x.device)[:, None] * columns + positions)
    picked = take_rows(reshape_unchecked(x, (prod(before), rows * span, prod(after))), positions)
    return moveaxis(reshape_unchecked(picked, (*before, *between, count, *after)), high - 1, -1)


def _size_of_matrix(*given: Any) -> int:
    return sum(x.size * x.size if len(x.shape) == 1 else x.size for x in given)


@composite(size=_size_of_matrix)
def diag(x: TensorLike, k: int = 0) -> Tensor:
    """The square matrix with a vector on its `k`-th diagonal; or that diagonal of a matrix."""
    x, k = as_tensor(x), as_int(k)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(
            f"expected a vector or a matrix, got shape {x.shape}; for the diagonals of a stack, "
            "write nn.diagonal(x, 0, -2, -1)"
        )
    row = x.pad([(k, 0) if k > 0 else (0, -k)]) if k else x
    return where(_diagonals(blank(row.shape * 2, x.device)) == k, row, False)


def meshgrid(*vectors: TensorLike, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Views that repeat each vector along the axes of the others.

    With `indexing="ij"` the axes come in order, and with `"xy"` the first two are exchanged.
    """
    if indexing not in ("ij", "xy") and (indexing is not None or len(vectors) > 1):
        raise ArgumentError(
            f'expected indexing="ij", which is the default in PyTorch, or "xy", which is the '
            f"default in NumPy; got {indexing!r}"
        )
    lines, axes = [flatten(x) for x in vectors], list(range(len(vectors)))
    axes[:2] = axes[:2][::-1] if indexing == "xy" else axes[:2]
    shape = tuple(lines[n].size for n in axes)
    return tuple(
        broadcast_to(reshape_unchecked(x, (x.size, *[1] * (len(axes) - 1 - axis))), shape)
        for x, axis in zip(lines, axes, strict=True)
    )


def eye(
    rows: int, columns: int | None = None, dtype: DTypeLike = "float32", device: str | None = None
) -> Tensor:
    """Ones on the diagonal, and zeros elsewhere."""
    return _identity(blank((rows, rows if columns is None else columns), device), as_dtype(dtype))


@composite
def _identity(like: Tensor, dtype: DType) -> Tensor:
    count = minimum(*like.shape)
    diagonal = arange(count, device=like.device) * (like.shape[1] + 1)
    marks = ones((1, count, 1), INT64 if dtype == BOOL else dtype, like.device)
    return cast(reshape_unchecked(add_rows(marks, diagonal, like.size), like.shape), dtype)
