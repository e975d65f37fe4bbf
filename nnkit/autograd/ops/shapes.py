"""Operations that rearrange elements and change none."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

from nnkit.autograd.dispatch import apply
from nnkit.autograd.operands import TensorLike, as_tensor, unify
from nnkit.autograd.records import Op
from nnkit.errors import ArgumentError, ShapeError
from nnkit.graph import primitives
from nnkit.graph.primitives import Axes, BasicKey, Shape, broadcast_shapes

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

Ints: TypeAlias = int | Sequence[int]

_reshape = Op(primitives.reshape, lambda g, operand_shape: reshape_to(g, operand_shape))
_transpose = Op(
    primitives.transpose,
    lambda g, axes: permute(g, [axes.index(axis) for axis in range(len(axes))]),
)
_broadcast_to = Op(primitives.broadcast_to, lambda g: g)
_subarray = Op(
    primitives.subarray,
    lambda g, operand_shape, key: apply(_assemble, g, shape=operand_shape, keys=(key,)),
)
_assemble: Op = Op(primitives.assemble, lambda g, position, keys: subarray(g, keys[position]))


def as_ints(values: Any) -> tuple[int, ...]:
    """Reads `3`, `(2, 3)`, or the `*args` of a call given either `2, 3` or `(2, 3)`."""
    if isinstance(values, tuple) and len(values) == 1:
        values = values[0]
    try:
        return tuple(map(operator.index, values if isinstance(values, Iterable) else (values,)))
    except TypeError:
        raise ArgumentError(f"expected an integer or a tuple of integers, got {values!r}") from None


def as_shape(sizes: Any) -> Shape:
    shape = as_ints(sizes)
    if min(shape, default=0) < 0:
        raise ShapeError(f"sizes cannot be negative, got shape {shape}")
    return shape


def as_axes(axes: Any, ndim: int) -> Axes:
    """Distinct axes counted from the front, in the order given."""
    given = as_ints(axes)
    for axis in given:
        if not -ndim <= axis < ndim:
            raise ShapeError(f"axis {axis} does not exist in a tensor with {ndim} axes")
    resolved = tuple([axis % ndim for axis in given])
    if len(set(resolved)) < len(resolved):
        raise ShapeError(f"axes {given} name one axis twice")
    return resolved


def reshape_to(x: Tensor, shape: Shape) -> Tensor:
    """`reshape` for a shape that is known to fit."""
    return apply(_reshape, x, shape=shape)


def subarray(x: Tensor, key: BasicKey) -> Tensor:
    """Basic indexing by a key that is known to fit."""
    return apply(_subarray, x, key=key)


def reshape(x: TensorLike, *shape: Ints) -> Tensor:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    x, asked = as_tensor(x), as_ints(shape)
    sizes = asked
    known = prod(size for size in asked if size != -1)
    if asked.count(-1) == 1 and known > 0:
        sizes = tuple(x.size // known if size == -1 else size for size in asked)
    if prod(sizes) != x.size or min(sizes, default=0) < 0:
        raise ShapeError(f"cannot reshape {x.shape}, which has {x.size} elements, to {asked}")
    return reshape_to(x, sizes)


def flatten(x: TensorLike, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """Merges the axes from `start_axis` to `end_axis`, both included, into one."""
    x = as_tensor(x)
    shape = x.shape or (1,)
    (start,), (end,) = as_axes(start_axis, len(shape)), as_axes(end_axis, len(shape))
    if start > end:
        raise ShapeError(f"start_axis {start_axis} comes after end_axis {end_axis}")
    return reshape_to(x, (*shape[:start], prod(shape[start : end + 1]), *shape[end + 1 :]))


def squeeze(x: TensorLike, axis: Ints | None = None) -> Tensor:
    """Removes the given axes of size 1, or all of them."""
    x = as_tensor(x)
    ones = [position for position, size in enumerate(x.shape) if size == 1]
    axes = ones if axis is None else as_axes(axis, x.ndim)
    if not set(axes) <= set(ones):
        raise ShapeError(f"only axes of size 1 can be squeezed; got axis {axis} of shape {x.shape}")
    return reshape_to(x, tuple(n for position, n in enumerate(x.shape) if position not in axes))


def expand_dims(x: TensorLike, axis: Ints) -> Tensor:
    """Inserts axes of size 1 at the given positions of the result."""
    x = as_tensor(x)
    ndim = x.ndim + len(as_ints(axis))
    axes, sizes = as_axes(axis, ndim), iter(x.shape)
    return reshape_to(x, tuple(1 if position in axes else next(sizes) for position in range(ndim)))


def permute(x: TensorLike, *axes: Ints) -> Tensor:
    """Reorders the axes: axis `i` of the result is axis `axes[i]` of `x`."""
    x = as_tensor(x)
    order = as_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(
            f"expected an order of all {x.ndim} axes, got {as_ints(axes)}; "
            "to exchange two axes, use swapaxes"
        )
    return apply(_transpose, x, axes=order)


def transpose(x: TensorLike, *axes: Ints) -> Tensor:
    """NumPy's transpose: reverses the axes, or puts them in the given order."""
    x = as_tensor(x)
    if len(axes) == 2 and x.ndim == 2 and as_axes(axes, 2) == (0, 1):
        raise ArgumentError(
            f"transpose{axes} leaves a matrix as it is in NumPy and flips it in PyTorch; "
            "write swapaxes(0, 1) to flip it, or permute(0, 1) to leave it"
        )
    return permute(x, *axes) if axes else permute(x, range(x.ndim)[::-1])


def swapaxes(x: TensorLike, first: int, second: int) -> Tensor:
    x = as_tensor(x)
    (first,), (second,) = as_axes(first, x.ndim), as_axes(second, x.ndim)
    order = list(range(x.ndim))
    order[first], order[second] = second, first
    return apply(_transpose, x, axes=tuple(order))


def broadcast_to(x: TensorLike, shape: Ints) -> Tensor:
    x, sizes = as_tensor(x), as_shape(shape)
    if x.shape != sizes and broadcast_shapes(x.shape, sizes) != sizes:
        raise ShapeError(f"cannot broadcast shape {x.shape} to {sizes}")
    return apply(_broadcast_to, x, shape=sizes)


def concatenate(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """Joins tensors along an axis that they already have."""
    pieces = _unify_some(tensors)
    (axis,) = as_axes(axis, pieces[0].ndim)
    before, after = pieces[0].shape[:axis], pieces[0].shape[axis + 1 :]
    for piece in pieces:
        if piece.ndim <= axis or (piece.shape[:axis], piece.shape[axis + 1 :]) != (before, after):
            raise ShapeError(
                f"shapes {pieces[0].shape} and {piece.shape} may differ only along axis {axis}"
            )
    ends = [0, *accumulate(piece.shape[axis] for piece in pieces)]
    keys = tuple((*[slice(None)] * axis, slice(*span), ...) for span in pairwise(ends))
    return apply(_assemble, *pieces, shape=(*before, ends[-1], *after), keys=keys)


def stack(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    pieces = _unify_some(tensors)
    shape = pieces[0].shape
    (axis,) = as_axes(axis, len(shape) + 1)
    for piece in pieces:
        if piece.shape != shape:
            raise ShapeError(f"stack expects equal shapes, got {shape} and {piece.shape}")
    keys = tuple((*[slice(None)] * axis, position, ...) for position in range(len(pieces)))
    return apply(_assemble, *pieces, shape=(*shape[:axis], len(pieces), *shape[axis:]), keys=keys)


def _unify_some(tensors: Iterable[TensorLike]) -> list[Tensor]:
    pieces = unify(*tensors)
    if not pieces:
        raise ArgumentError("expected at least one tensor to join, got none")
    return pieces
