"""NumPy's indexing. Slices are views; all index arrays fold into one, along one axis."""

from __future__ import annotations

import operator
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnkit.autograd.dispatch import apply
from nnkit.autograd.operands import TensorLike, as_tensor, cast, from_plain
from nnkit.autograd.ops.bounds import checked_indices, out_of_range
from nnkit.autograd.ops.creation import zeros_like
from nnkit.autograd.ops.gathering import put_rows, take_rows
from nnkit.autograd.ops.logic import where
from nnkit.autograd.ops.shapes import broadcast_to, moveaxis, reshape_to, subarray
from nnkit.autograd.records import Op
from nnkit.errors import ArgumentError, DTypeError, OutOfRangeError
from nnkit.graph import primitives
from nnkit.graph.dtypes import BOOL, INT64
from nnkit.graph.primitives import BasicKey, Shape

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

_overlay = Op(
    primitives.assemble,
    lambda g, keys: _overlaid(g, keys[1], zeros_like(subarray(g, keys[1]))),
    lambda g, keys: subarray(g, keys[1]),
)


def _overlaid(x: Tensor, key: BasicKey, values: Tensor) -> Tensor:
    return apply(_overlay, x, values, shape=x.shape, keys=((...,), key), adding=False)


def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]`. The gradients of an element that is picked twice add up."""
    basic, picks, adjacent = _parse(x, key)
    x = subarray(x, basic)
    if not picks:
        return x
    rows = _Rows.of(x, picks, adjacent)
    return reshape_to(take_rows(reshape_to(rows.table, rows.folded()), rows.indices), rows.picked)


def index_assign(x: Tensor, key: Any, values: TensorLike) -> Tensor:
    """A new tensor: `x`, with `x[key]` replaced by `values`, which broadcast and take its dtype.

    Of repeated indices the last wins. Both `x` and the values that remain get gradients.
    """
    values = as_tensor(values, like=x)
    if values.is_floating and not x.is_floating:
        raise DTypeError(f"expected {x.dtype} values, got {values.dtype}; convert them with .to")
    values = cast(values, x.dtype)
    if not values.shape and getattr(key, "dtype", None) == BOOL and key.shape == x.shape:
        return where(key, values, x)  # needs no count of the mask, so it compiles
    basic, picks, adjacent = _parse(x, key)
    whole = all(item is ... or item == slice(None) for item in basic)
    part = x if whole else subarray(x, basic)
    if not picks:
        return _overlaid(x, basic, broadcast_to(values, part.shape))
    rows = _Rows.of(part, picks, adjacent)
    outer, _, width = rows.folded()
    values = reshape_to(broadcast_to(values, rows.picked), (outer, rows.indices.size, width))
    part = put_rows(rows.table, rows.indices, values)
    part = part if adjacent else moveaxis(part, range(len(picks)), list(picks))
    return part if whole else _overlaid(x, basic, part)


def _parse(x: Tensor, key: Any) -> tuple[BasicKey, dict[int, Tensor], bool]:
    """A basic key; the index arrays by the axis that they then index; and whether they adjoin."""
    items = [_read_item(item, x) for item in (key if isinstance(key, tuple) else (key,))]
    gathers = not all(map(_is_basic, items))
    basic: list[Any] = []
    picks: dict[int, Tensor] = {}
    axis, shape = 0, x.shape
    for item in _spell_out(items, x):
        if isinstance(item, int):
            if not -shape[axis] <= item < shape[axis]:
                raise out_of_range(item, shape[axis], f"axis {axis}")
            if gathers:  # NumPy counts it among the arrays when it places their axes
                picks[len(basic)] = from_plain(item % shape[axis], INT64, x.device)
                item = slice(None)
        elif not _is_basic(item):
            picks[len(basic)] = checked_indices(item, shape[axis], f"axis {axis}")
            item = slice(None)
        basic.append(item)
        axis += item is not None
    if not gathers:
        return (*basic, ...), picks, True
    picking = [n for n, item in enumerate(items) if isinstance(item, int) or not _is_basic(item)]
    return (*basic, ...), picks, picking[-1] - picking[0] == len(picking) - 1


class _Rows(NamedTuple):
    """The picked axes of `table` lie together, from `first` up to `end`, and act as one."""

    table: Tensor
    first: int
    end: int
    indices: Tensor  # a vector
    picked: Shape  # of `x[key]`

    @classmethod
    def of(cls, x: Tensor, picks: dict[int, Tensor], adjacent: bool) -> _Rows:
        (first, flat), *others = picks.items()
        for axis, indices in others:
            flat = flat * x.shape[axis] + indices
        if not adjacent:  # NumPy then puts the indices' axes in front
            x, first = moveaxis(x, list(picks), range(len(picks))), 0
        end = first + len(picks)
        picked = (*x.shape[:first], *flat.shape, *x.shape[end:])
        return cls(x, first, end, reshape_to(flat, (flat.size,)), picked)

    def folded(self) -> Shape:
        shape = self.table.shape
        return (
            prod(shape[: self.first]),
            prod(shape[self.first : self.end]),
            prod(shape[self.end :]),
        )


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
