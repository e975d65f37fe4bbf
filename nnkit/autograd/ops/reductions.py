"""Operations that collapse axes. `axis=None` means all of them."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from nnkit.autograd.dispatch import apply
from nnkit.autograd.operands import TensorLike, as_floating, as_tensor, cast, snapshot, widen
from nnkit.autograd.ops.creation import arange
from nnkit.autograd.ops.elementwise import isnan, where
from nnkit.autograd.ops.shapes import Ints, as_axes, broadcast_to, flatten, reshape_to
from nnkit.autograd.records import Op
from nnkit.errors import ShapeError
from nnkit.graph import primitives
from nnkit.graph.dtypes import BOOL, INT64, UINT64
from nnkit.graph.primitives import Axes

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def _is_extreme(x: Tensor, extreme: Tensor) -> Tensor:
    return (x == extreme) | isnan(x)


def _share_among_ties(g: Tensor, x: Tensor, out: Tensor, axes: Axes) -> Tensor:
    chosen = _is_extreme(x, out)
    return where(chosen, widen(g) / sum(chosen, axes, keepdims=True), 0)


_sum = Op(primitives.reduce_sum, lambda g, operand_shape: broadcast_to(g, operand_shape))
_max = Op(primitives.reduce_max, _share_among_ties)
_min = Op(primitives.reduce_min, _share_among_ties)


def _axes(x: Tensor, axis: Ints | None) -> Axes:
    return tuple(range(x.ndim) if axis is None else sorted(as_axes(axis, x.ndim)))


def _count(x: Tensor, axis: Ints | None) -> int:
    return prod(x.shape[position] for position in _axes(x, axis))


def _reduce(op: Op, x: Tensor, axis: Ints | None, keepdims: bool) -> Tensor:
    axes = _axes(x, axis)
    if not axes:
        return snapshot(x)
    if op is not _sum and x.size == 0 and _count(x, axes) == 0:
        raise ShapeError(f"{op.primitive} needs an element, but shape {x.shape} has none there")
    kept = apply(op, x, axes=axes)
    if keepdims:
        return kept
    return reshape_to(
        kept, tuple([n for position, n in enumerate(x.shape) if position not in axes])
    )


def sum(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """16-bit floats are added in float32; bools and integers in 64 bits."""
    x = as_tensor(x)
    if x.is_floating:
        return cast(_reduce(_sum, widen(x), axis, keepdims), x.dtype)
    return _reduce(_sum, x if x.dtype == UINT64 else cast(x, INT64), axis, keepdims)


def mean(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    x = as_floating(x)
    return cast(_reduce(_sum, widen(x), axis, keepdims) / _count(x, axis), x.dtype)


def max(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    return _reduce(_max, as_tensor(x), axis, keepdims)


def min(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Ties share the gradient."""
    return _reduce(_min, as_tensor(x), axis, keepdims)


def any(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    x = cast(as_tensor(x), BOOL)
    return _reduce(_max, x, axis, keepdims) if x.size else sum(x, axis, keepdims) > 0


def all(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    x = cast(as_tensor(x), BOOL)
    return _reduce(_min, x, axis, keepdims) if x.size else sum(x, axis, keepdims) == 0


def argmax(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, counted in row-major order if `axis` is None."""
    return _first_extreme(_max, as_tensor(x).detach(), axis, keepdims)


def argmin(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, counted in row-major order if `axis` is None."""
    return _first_extreme(_min, as_tensor(x).detach(), axis, keepdims)


def _first_extreme(op: Op, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return reshape_to(_first_extreme(op, flatten(x), 0, True), (1,) * (x.ndim * keepdims))
    (axis,) = as_axes(axis, x.ndim)
    length = x.shape[axis]
    positions = reshape_to(arange(length, device=x.device), (length, *[1] * (x.ndim - axis - 1)))
    chosen = _is_extreme(x, _reduce(op, x, axis, keepdims=True))
    return min(where(chosen, positions, length), axis, keepdims)
