"""Operations that collapse axes. `axis=None` means all of them."""

from __future__ import annotations

import math
from numbers import Real
from typing import TYPE_CHECKING

from nnkit.autograd.conversion import cast, snapshot, widen
from nnkit.autograd.dispatch import apply
from nnkit.autograd.fusing import fused, scripted
from nnkit.autograd.modes import modes
from nnkit.autograd.operands import TensorLike, as_floating, as_tensor
from nnkit.autograd.ops.creation import arange, ones_like
from nnkit.autograd.ops.joining import concatenate
from nnkit.autograd.ops.logic import isnan, where
from nnkit.autograd.ops.shapes import Ints, as_axes, flatten, moveaxis
from nnkit.autograd.records import Op
from nnkit.autograd.views import reshape_to, spread_to
from nnkit.errors import ArgumentError, ShapeError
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


def _to_the_first(g: Tensor, x: Tensor, out: Tensor, axes: Axes) -> Tensor:
    window = tuple([size if axis in axes else 1 for axis, size in enumerate(x.shape)])
    positions = reshape_to(arange(math.prod(window), dtype="int32", device=x.device), window)
    first = apply(_min, where(_is_extreme(x, out), positions, positions.size), axes=axes)
    return where(positions == first, g, 0)


def _product_of_others(g: Tensor, x: Tensor, axes: Axes) -> Tensor:
    if modes.recording:  # to be differentiated again, and dividing by zeros would lose terms
        last = range(-len(axes), 0)
        moved = moveaxis(x, axes, last)
        others = _others(flatten(moved, last[0]))
        return g * moveaxis(reshape_to(others, moved.shape), last, axes)
    zero = x == 0
    factors = where(zero, 1, x)
    alone = sum(zero, axes, keepdims=True) == cast(zero, INT64)
    return where(alone, g * apply(_prod, factors, axes=axes) / factors, 0)


def _others(x: Tensor) -> Tensor:
    """The product of all other elements of the last axis, by multiplication alone."""
    length = x.shape[-1]
    if length <= 1:
        return ones_like(x)
    half = (length + 1) // 2
    left, right = x[..., :half], concatenate([x[..., half:], ones_like(x[..., : length % 2])], -1)
    rest = _others(left * right)
    return concatenate([rest * right, rest * left], -1)[..., :length]


_sum = Op(primitives.reduce_sum, lambda g, operand_shape: spread_to(g, operand_shape))
_prod = Op(primitives.reduce_prod, _product_of_others)
_max = Op(primitives.reduce_max, _share_among_ties)
_first_max = Op(primitives.reduce_max, _to_the_first)
_min = Op(primitives.reduce_min, _share_among_ties)


def _axes(x: Tensor, axis: Ints | None) -> Axes:
    ndim = len(x._data.shape)
    if axis is None:
        return tuple(range(ndim))
    axes = as_axes(axis, ndim)
    return axes if len(axes) < 2 else tuple(sorted(axes))


def _count(x: Tensor, axes: Axes) -> int:
    return math.prod(map(x.shape.__getitem__, axes))


def _dropping(kept: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    if keepdims:
        return kept
    return reshape_to(
        kept, tuple([n for axis, n in enumerate(kept._data.shape) if axis not in axes])
    )


def _reduce(op: Op, x: Tensor, axis: Ints | None, keepdims: bool) -> Tensor:
    axes = _axes(x, axis)
    if not axes:
        return snapshot(x)
    if (op is _max or op is _min) and 0 in x.shape and _count(x, axes) == 0:
        raise ShapeError(f"{op.primitive} needs an element, but shape {x.shape} has none there")
    return _dropping(apply(op, x, axes=axes), axes, keepdims)


def accumulating(x: Tensor) -> Tensor:
    """`x` in a dtype to add up in: 16-bit floats in float32, and bools and integers in 64 bits."""
    if x.is_floating:
        return widen(x)
    return x if x.dtype == UINT64 else cast(x, INT64)


def _total(op: Op, x: Tensor, axis: Ints | None, keepdims: bool) -> Tensor:
    total = _reduce(op, accumulating(x), axis, keepdims)
    return cast(total, x._data.dtype) if x.is_floating else total


@scripted
def sum(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """Bools and integers give 64-bit integers."""
    return _total(_sum, as_tensor(x), axis, keepdims)


@fused
def prod(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """Bools and integers give 64-bit integers."""
    return _total(_prod, as_tensor(x), axis, keepdims)


@scripted
def mean(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The mean along `axis`, or of all elements, as floats."""
    x = as_floating(x)
    axes = _axes(x, axis)
    return cast(_reduce(_sum, widen(x), axes, keepdims) / _count(x, axes), x.dtype)


@fused
def var(
    x: TensorLike, axis: Ints | None = None, keepdims: bool = False, *, ddof: float = 0
) -> Tensor:
    """The mean squared deviation, as in NumPy. PyTorch's default is `ddof=1`."""
    x = as_floating(x)
    return cast(_variance(widen(x), _axes(x, axis), keepdims, ddof), x.dtype)


@fused
def std(
    x: TensorLike, axis: Ints | None = None, keepdims: bool = False, *, ddof: float = 0
) -> Tensor:
    """The root of `var`. Its gradient is 0 where all elements are equal."""
    x = as_floating(x)
    return cast(root(_variance(widen(x), _axes(x, axis), keepdims, ddof), 2), x.dtype)


def _variance(x: Tensor, axes: Axes, keepdims: bool, ddof: float) -> Tensor:
    centered = x - mean(x, axes, keepdims=True)
    freedom = _count(x, axes) - ddof
    return sum(centered * centered, axes, keepdims) / (freedom if freedom > 0 else 0)


def root(total: Tensor, degree: float) -> Tensor:
    """With gradient 0 at 0, where the true one is infinite and would turn into NaN."""
    zero = total == 0
    return where(zero, 0, where(zero, 1, total) ** (1 / degree))


@fused
def norm(
    x: TensorLike, ord: float | None = None, axis: Ints | None = None, keepdims: bool = False
) -> Tensor:
    """The vector norm over the axes. `ord` is above 0, or 2 if None. Zeros have gradient 0."""
    x = as_floating(x)
    if ord is not None and len(_axes(x, axis)) == 2:
        raise ArgumentError(
            "a norm of some order over two axes is a matrix norm in NumPy and a vector norm in "
            "PyTorch; for the vector norm, flatten those axes first"
        )
    ord = 2 if ord is None else ord
    if not (isinstance(ord, Real) and ord > 0):
        raise ArgumentError(f"expected an order above 0, got {ord!r}")
    wide = widen(x)
    if ord == math.inf:
        return max(abs(x), axis, keepdims)
    if ord == 1:
        return sum(abs(x), axis, keepdims)
    powers = wide * wide if ord == 2 else root(abs(wide), 1 / ord)
    return cast(root(sum(powers, axis, keepdims), ord), x.dtype)


@fused
def logsumexp(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, which does not overflow."""
    x = as_floating(x)
    axes, wide = _axes(x, axis), widen(x)
    shift = max(wide.detach(), axes, keepdims=True) if x.size else sum(wide.detach(), axes, True)
    shift = where(abs(shift) == math.inf, 0, shift)
    total = sum((wide - shift).exp(), axes, keepdims=True).log() + shift
    return cast(_dropping(total, axes, keepdims), x.dtype)


@fused
def max(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    return _reduce(_max, as_tensor(x), axis, keepdims)


def first_max(x: Tensor, axis: Ints) -> Tensor:
    """`max` over axes that are not empty, in which the first of a tie takes the whole gradient."""
    return _reduce(_first_max, x, axis, keepdims=False)


@fused
def min(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Ties share the gradient."""
    return _reduce(_min, as_tensor(x), axis, keepdims)


@fused
def any(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """Whether some element along `axis` is nonzero; false of no elements."""
    x = cast(as_tensor(x), BOOL)
    return _reduce(_max, x, axis, keepdims) if x.size else sum(x, axis, keepdims) > 0


@fused
def all(x: TensorLike, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """Whether every element along `axis` is nonzero; true of no elements."""
    x = cast(as_tensor(x), BOOL)
    return _reduce(_min, x, axis, keepdims) if x.size else sum(x, axis, keepdims) == 0


@fused
def argmax(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, counted in row-major order if `axis` is None."""
    return _first_extreme(_max, as_tensor(x).detach(), axis, keepdims)


@fused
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
