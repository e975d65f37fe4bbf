"""Comparisons, logic, bits, and choosing by a condition."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from nnkit.core.conversion import cast, move
from nnkit.core.dispatch import apply
from nnkit.core.promotion import TensorLike, as_floating, as_tensor, is_tensor, pair, require_fit
from nnkit.core.tape import Op
from nnkit.errors import DTypeError
from nnkit.graph import primitives
from nnkit.graph.dtypes import BOOL
from nnkit.graph.sizes import is_exactly

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

_where = Op(primitives.where, None, lambda g, x: where(x, g, 0), lambda g, x: where(x, 0, g))
_less = Op(primitives.less)
_less_equal = Op(primitives.less_equal)
_equal = Op(primitives.equal)
_not_equal = Op(primitives.not_equal)
_isfinite = Op(primitives.isfinite)
_and = Op(primitives.bitwise_and)
_or = Op(primitives.bitwise_or)
_xor = Op(primitives.bitwise_xor)
_invert = Op(primitives.invert)
_left_shift = Op(primitives.left_shift)
_right_shift = Op(primitives.right_shift)


def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> Tensor:
    """`x` where the bool `condition` holds, and `y` elsewhere."""
    chosen, other = pair(x, y)
    for value in (x, y):
        if is_exactly(value, int, float):
            require_fit(value, chosen._data.dtype)
    mask = as_tensor(condition, like=chosen)
    if mask._data.dtype != BOOL:
        raise DTypeError(f"where expects a bool condition, got {mask.dtype}; compare it: != 0")
    if chosen is not x and other is not y and not (is_tensor(x) or is_tensor(y)):
        chosen, other = move(chosen, mask.device), move(other, mask.device)
    return apply(_where, mask, chosen, other)


def less(x: TensorLike, y: TensorLike) -> Tensor:
    """`x < y` for each element, as bools."""
    return apply(_less, *pair(x, y))


def less_equal(x: TensorLike, y: TensorLike) -> Tensor:
    """`x <= y` for each element, as bools."""
    return apply(_less_equal, *pair(x, y))


def greater(x: TensorLike, y: TensorLike) -> Tensor:
    """`x > y` for each element, as bools."""
    return apply(_less, *pair(y, x))


def greater_equal(x: TensorLike, y: TensorLike) -> Tensor:
    """`x >= y` for each element, as bools."""
    return apply(_less_equal, *pair(y, x))


def equal(x: TensorLike, y: TensorLike) -> Tensor:
    """`x == y` for each element, as bools."""
    return apply(_equal, *pair(x, y))


def not_equal(x: TensorLike, y: TensorLike) -> Tensor:
    """`x != y` for each element, as bools."""
    return apply(_not_equal, *pair(x, y))


def isfinite(x: TensorLike) -> Tensor:
    """True where an element is neither infinite nor NaN."""
    return apply(_isfinite, as_floating(x))


def isnan(x: TensorLike) -> Tensor:
    """True where an element is NaN."""
    x = as_tensor(x)
    return apply(_not_equal, x, x)


def isinf(x: TensorLike) -> Tensor:
    """True where an element is infinite, of either sign."""
    return equal(abs(as_floating(x).detach()), inf)


def _bitwise(op: Op, *operands: Tensor) -> Tensor:
    if operands[0].is_floating:
        raise DTypeError(f"{op.primitive} expects bool or integer tensors, got {operands[0].dtype}")
    return apply(op, *operands)


def bitwise_and(x: TensorLike, y: TensorLike) -> Tensor:
    return _bitwise(_and, *pair(x, y))


def bitwise_or(x: TensorLike, y: TensorLike) -> Tensor:
    return _bitwise(_or, *pair(x, y))


def bitwise_xor(x: TensorLike, y: TensorLike) -> Tensor:
    return _bitwise(_xor, *pair(x, y))


def invert(x: TensorLike) -> Tensor:
    return _bitwise(_invert, as_tensor(x))


def _shift(op: Op, x: Tensor, bits: int) -> Tensor:
    if x.dtype == BOOL or not is_exactly(bits, int) or not 0 <= bits < 8 * x.dtype.itemsize:
        raise DTypeError(f"a {x.dtype} tensor cannot be shifted by {bits!r} bits")
    return _bitwise(op, *pair(x, bits))


def left_shift(x: TensorLike, bits: int) -> Tensor:
    """Integers shifted by a Python integer that is less than their width."""
    return _shift(_left_shift, as_tensor(x), bits)


def right_shift(x: TensorLike, bits: int) -> Tensor:
    """Integers shifted by a Python integer that is less than their width."""
    return _shift(_right_shift, as_tensor(x), bits)


def _truths(x: TensorLike, y: TensorLike) -> tuple[Tensor, Tensor]:
    first = as_tensor(x, like=y if is_tensor(y) else None)
    return cast(first, BOOL), cast(as_tensor(y, like=first), BOOL)


def logical_and(x: TensorLike, y: TensorLike) -> Tensor:
    """True where both are nonzero."""
    return apply(_and, *_truths(x, y))


def logical_or(x: TensorLike, y: TensorLike) -> Tensor:
    """True where either is nonzero."""
    return apply(_or, *_truths(x, y))


def logical_xor(x: TensorLike, y: TensorLike) -> Tensor:
    """True where just one is nonzero."""
    return apply(_xor, *_truths(x, y))


def logical_not(x: TensorLike) -> Tensor:
    """True where `x` is zero."""
    return apply(_invert, cast(as_tensor(x), BOOL))
