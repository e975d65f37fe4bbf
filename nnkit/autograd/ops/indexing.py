"""NumPy's indexing. Slices are views; all index arrays fold into one `take` along one axis."""

from __future__ import annotations

import operator
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nnkit.autograd.dispatch import apply, check
from nnkit.autograd.operands import as_tensor, cast, from_plain, widen
from nnkit.autograd.ops.elementwise import where
from nnkit.autograd.ops.shapes import permute, reshape_to, subarray
from nnkit.autograd.records import Op
from nnkit.errors import ArgumentError, DTypeError, OutOfRangeError
from nnkit.graph import primitives
from nnkit.graph.dtypes import BOOL, INT64, UINT64

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

_take = Op(
    primitives.take,
    lambda g, y, operand_shape: apply(_scatter_add, widen(g), y, size=operand_shape[1]),
    None,
)
_scatter_add: Op = Op(primitives.scatter_add, lambda g, y: apply(_take, g, y), None)


def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]`. The gradients of an element that is picked twice add up."""
    items = [_read_item(item, x) for item in (key if isinstance(key, tuple) else (key,))]
    gathers = not all(_is_basic(item) for item in items)
    picking = [n for n, item in enumerate(items) if isinstance(item, int) or not _is_basic(item)]
    adjacent = gathers and picking[-1] - picking[0] == len(picking) - 1

    basic: list[Any] = []
    picks: dict[int, Tensor] = {}  # by the axis that they index once the basic key is applied
    axis = 0
    for item in _spell_out(items, x):
        if isinstance(item, int):
            if not -x.shape[axis] <= item < x.shape[axis]:
                raise _out_of_range(item, axis, x.shape[axis])
            if gathers:  # NumPy counts it among the arrays when it places their axes
                picks[len(basic)] = from_plain(item % x.shape[axis], INT64, x.device)
                item = slice(None)
        elif not _is_basic(item):
            picks[len(basic)] = _checked(item, axis, x.shape[axis])
            item = slice(None)
        basic.append(item)
        axis += item is not None
    x = subarray(x, (*basic, ...))
    return _gather(x, picks, adjacent) if gathers else x


def _is_basic(item: object) -> bool:
    return item is None or item is ... or isinstance(item, int | slice)


def _read_item(item: Any, x: Tensor) -> Any:
    """One item of a key, as None, an Ellipsis, an int, a slice of ints, or a tensor."""
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        bounds = [n if n is None else operator.index(n) for n in (item.start, item.stop, item.step)]
        if bounds[2] == 0:
            raise ArgumentError("a slice's step cannot be 0")
        return slice(*bounds)
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    indices = as_tensor(np.zeros(0, INT64) if isinstance(item, list) and not item else item, x)
    if indices.is_floating or (indices.dtype == BOOL and not indices.shape):
        raise DTypeError(f"expected integers, slices or a mask as an index, got {indices!r}")
    return indices


def _spell_out(items: list[Any], x: Tensor) -> list[Any]:
    """The key with one item per axis: the Ellipsis as slices, and masks as positions."""

    def width(item: Any) -> int:
        if item is None or item is ...:
            return 0
        return 1 if _is_basic(item) or item.dtype != BOOL else int(item.ndim)

    spare = x.ndim - sum(map(width, items))
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise OutOfRangeError(f"too many indices for a tensor of shape {x.shape}")
    spelled: list[Any] = []
    axis = 0
    for item in items:
        if item is ...:
            spelled += [slice(None)] * spare
            axis += spare
        elif _is_basic(item) or item.dtype != BOOL:
            spelled.append(item)
        elif item.shape == x.shape[axis : axis + item.ndim]:
            spelled += [from_plain(found, INT64, item.device) for found in item._host().nonzero()]
        else:
            raise OutOfRangeError(f"a mask of shape {item.shape} does not fit {x.shape[axis:]}")
        axis += width(item)
    return spelled


def _checked(indices: Tensor, axis: int, size: int) -> Tensor:
    """The indices counted from the front. Checked here, since CuPy would wrap them around."""
    lowest = 0 if indices.dtype == UINT64 else -size  # the largest turn negative in int64

    def failure(values: NDArray[Any]) -> OutOfRangeError:
        return _out_of_range(values[(values < lowest) | (values >= size)][0], axis, size)

    wide = cast(indices, INT64)
    check(((wide >= lowest) & (wide < size)).all(), failure, indices)
    return where(wide < 0, wide + size, wide)


def _out_of_range(value: int, axis: int, size: int) -> OutOfRangeError:
    return OutOfRangeError(f"index {value} is out of range for axis {axis}, which has size {size}")


def _gather(x: Tensor, picks: dict[int, Tensor], adjacent: bool) -> Tensor:
    """The picked axes give way to the indices' shape: in place if `adjacent`, else in front."""
    (first, flat), *others = picks.items()
    for axis, indices in others:
        flat = flat * x.shape[axis] + indices
    if not adjacent:
        x = permute(x, [*picks, *(axis for axis in range(x.ndim) if axis not in picks)])
        first = 0
    end = first + len(picks)
    before, picked, after = x.shape[:first], x.shape[first:end], x.shape[end:]
    table = reshape_to(x, (prod(before), prod(picked), prod(after)))
    taken = apply(_take, table, reshape_to(flat, (flat.size,)))
    return reshape_to(taken, (*before, *flat.shape, *after))
