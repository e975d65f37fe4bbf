"""Operations that depend on the order along an axis: running sums and sorts."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, NamedTuple, Never

from nnkit.core.composite import composite
from nnkit.core.conversion import cast, widen
from nnkit.core.dispatch import apply
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.core.tape import Op
from nnkit.core.views import reshape_unchecked
from nnkit.errors import ShapeError, hints
from nnkit.graph import primitives
from nnkit.graph.dtypes import FLOAT32, INT64
from nnkit.ops.creation import arange
from nnkit.ops.gathering import take_checked
from nnkit.ops.shapes import as_axes, flatten, flip, swapaxes

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

_cumsum: Op = Op(primitives.cumsum, lambda g: flip(apply(_cumsum, flip(g, 1)), 1))
_argsort = Op(primitives.argsort)
_smallest = Op(primitives.smallest)
_rank = Op(primitives.rank)

_WORTH_PACKING = 2048


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@composite
def cumsum(x: TensorLike, axis: int | None = None) -> Tensor:
    """Running sums along an axis, or over all elements in row-major order."""
    x = as_tensor(x) if axis is not None else flatten(x)
    (axis,), shape = as_axes(axis or 0, x.ndim), x.shape
    rows = reshape_unchecked(x, (prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])))
    return reshape_unchecked(apply(_cumsum, rows), shape)


def _order(x: Tensor, axis: int, count: int, descending: bool) -> Tensor:
    """The first `count` positions of a stable sort."""
    keys, last, length = x.detach(), x.ndim - 1, x.shape[axis]
    keys = widen(keys) if x.is_floating else keys
    keys = keys if axis == last else swapaxes(keys, axis, last)
    if keys.dtype == FLOAT32 and x.size >= _WORTH_PACKING and length < 2**32:
        order = by_packed_keys(_packed(keys, descending), count, 32)
    else:
        order = _by_comparing(keys, count, descending)
    return order if axis == last else swapaxes(order, axis, last)


@composite
def _by_comparing(x: Tensor, count: int, descending: bool) -> Tensor:
    if descending:  # reversed twice, so that equal elements still keep their order
        return x.shape[-1] - 1 - flip(apply(_argsort, flip(x, -1)), -1)[..., :count]
    return apply(_argsort, x)[..., :count]


@composite
def _packed(x: Tensor, descending: bool) -> Tensor:
    ranks = cast(apply(_rank, x), INT64)
    return ((-ranks if descending else ranks) << 32) | arange(x.shape[-1], device=x.device)


def by_packed_keys(keys: Tensor, count: int, bits: int) -> Tensor:
    """Sorts keys whose low bits are their positions, which is ten times faster than `argsort`."""
    return apply(_smallest, keys, count=count) & (1 << bits) - 1


def argsort(x: TensorLike, axis: int = -1, descending: bool = False, **unknown: Never) -> Tensor:
    """The positions that sort `x`. Equal elements keep their order, and NaN is the largest."""
    if unknown:
        hints.refuse_keywords("argsort", unknown)
    x = as_tensor(x)
    (axis,) = as_axes(axis, x.ndim)
    return _order(x, axis, x.shape[axis], descending)


def sort(x: TensorLike, axis: int = -1, descending: bool = False, **unknown: Never) -> Tensor:
    """The sorted values. `argsort` gives their positions."""
    if unknown:
        hints.refuse_keywords("sort", unknown)
    x = as_tensor(x)
    return take_checked(x, argsort(x, axis, descending), axis % x.ndim)


def topk(x: TensorLike, k: int, axis: int = -1, largest: bool = True, **unknown: Never) -> TopK:
    """The `k` largest or smallest elements, the most extreme first, and their positions."""
    if unknown:
        hints.refuse_keywords("topk", unknown)
    x = as_tensor(x)
    (axis,) = as_axes(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"expected k from 0 to the axis's size {x.shape[axis]}, got {k}")
    indices = _order(x, axis, k, largest)
    return TopK(take_checked(x, indices, axis), indices)
