"""Arithmetic, comparison and logic, element by element, with broadcasting."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from nnkit.autograd.base import TensorBase
from nnkit.autograd.dispatch import apply
from nnkit.autograd.operands import (
    TensorLike,
    as_floating,
    as_tensor,
    cast,
    from_plain,
    is_tensor,
    snapshot,
    unify,
    widen,
)
from nnkit.autograd.records import Op
from nnkit.errors import DTypeError
from nnkit.graph import primitives
from nnkit.graph.dtypes import BOOL, is_floating, is_half

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor

_add = Op(primitives.add, lambda g: g, lambda g: g)
_subtract = Op(primitives.subtract, lambda g: g, lambda g: -g)
_multiply = Op(primitives.multiply, lambda g, y: g * y, lambda g, x: g * x)
_divide = Op(primitives.divide, lambda g, y: g / y, lambda g, y, out: -g * (out / y))
_power = Op(
    primitives.power,
    lambda g, x, y: g * y * x ** where((y == 0) & (x == 0), 1, y - 1),
    lambda g, x, y, out: g * out * log(where((x == 0) & (y >= 0), 1, x)),
)
_maximum = Op(
    primitives.maximum, lambda g, x, y: _if_greater(g, x, y), lambda g, x, y: _if_greater(g, y, x)
)
_minimum = Op(
    primitives.minimum, lambda g, x, y: _if_greater(g, y, x), lambda g, x, y: _if_greater(g, x, y)
)
_relu = Op(primitives.maximum, lambda g, out: where(out <= 0, 0, g), None)
_negative = Op(primitives.negative, lambda g: -g)
_absolute = Op(primitives.absolute, lambda g, x: where(x == 0, 0, where(x < 0, -g, g)))
_sqrt = Op(primitives.sqrt, lambda g, out: g / (2 * out))
_exp = Op(primitives.exp, lambda g, out: g * out)
_log = Op(primitives.log, lambda g, x: g / x)
_tanh = Op(primitives.tanh, lambda g, out: g * (1 - out * out))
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
_right_shift = Op(primitives.right_shift)


def _if_greater(gradient: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The share of a maximum's gradient that `x` gets; a tie splits it."""
    return where(x < y, 0, where(x == y, gradient / 2, gradient))


def _pair(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    """`unify` for two values, with short cuts for the usual cases."""
    if isinstance(x, TensorBase) and not x.is_plain:
        dtype = x._data.dtype
        if isinstance(y, TensorBase):
            if y._data.dtype is dtype and not y.is_plain:
                return x, y  # type: ignore[return-value]
        elif type(y) in (float, int) and is_floating(dtype):
            return x, from_plain(y, dtype, x.device)  # type: ignore[return-value]
    x, y = unify(x, y)
    return x, y


def _arithmetic(op: Op, x: TensorLike, y: TensorLike) -> Tensor:
    left, right = _pair(x, y)
    dtype = left._data.dtype
    if is_half(dtype) and (_is_number(x) or _is_number(y)):
        # Rounded to 16 bits first, 0.001 would be off by 0.05% and 1e5 would be infinite.
        left, right = _pair(
            x if _is_number(x) else widen(left), y if _is_number(y) else widen(right)
        )
        return cast(apply(op, left, right), dtype)
    if dtype == BOOL and op is _subtract:
        raise DTypeError("bool tensors cannot be subtracted; use ^ for the elements that differ")
    return apply(op, left, right)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number)


def _floating_pair(x: TensorLike, y: TensorLike) -> tuple[TensorLike, TensorLike]:
    """Makes sure that one of the two is a floating tensor."""
    if (is_tensor(x) and x.is_floating) or (is_tensor(y) and y.is_floating):
        return x, y
    return (x, as_floating(y)) if is_tensor(y) else (as_floating(x), y)


def _bitwise(op: Op, *values: TensorLike) -> Tensor:
    operands = unify(*values)
    if operands[0].is_floating:
        raise DTypeError(f"{op.primitive} expects bool or integer tensors, got {operands[0].dtype}")
    return apply(op, *operands)


def add(x: TensorLike, y: TensorLike) -> Tensor:
    return _arithmetic(_add, x, y)


def subtract(x: TensorLike, y: TensorLike) -> Tensor:
    return _arithmetic(_subtract, x, y)


def multiply(x: TensorLike, y: TensorLike) -> Tensor:
    return _arithmetic(_multiply, x, y)


def divide(x: TensorLike, y: TensorLike) -> Tensor:
    """True division: integers give float32."""
    return _arithmetic(_divide, *_floating_pair(x, y))


def power(x: TensorLike, y: TensorLike) -> Tensor:
    """`x ** y`. Integers stay integers only under an exponent that is a Python integer from 1."""
    if is_tensor(x) and type(y) is int and y >= 1 and (y <= 3 or not x.is_floating):
        if y == 1:
            return snapshot(x)
        root = power(x, y // 2)
        return root * root * x if y % 2 else root * root
    return _arithmetic(_power, *_floating_pair(x, y))


def maximum(x: TensorLike, y: TensorLike) -> Tensor:
    """The larger of each pair, or NaN if either is. A tie splits the gradient."""
    return apply(_maximum, *_pair(x, y))


def minimum(x: TensorLike, y: TensorLike) -> Tensor:
    """The smaller of each pair, or NaN if either is. A tie splits the gradient."""
    return apply(_minimum, *_pair(x, y))


def clip(x: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` held within the bounds. At a bound, the gradient still goes to `x`."""
    result = snapshot(as_tensor(x))
    if min is not None:
        result = where(result < min, min, result)
    if max is not None:
        result = where(result > max, max, result)
    return result


def relu(x: TensorLike) -> Tensor:
    """`max(x, 0)`, with gradient 0 at 0."""
    return apply(_relu, *_pair(as_tensor(x), 0))


def negative(x: TensorLike) -> Tensor:
    x = as_tensor(x)
    if x.dtype == BOOL:
        raise DTypeError("a bool tensor cannot be negated; use ~ to invert it")
    return apply(_negative, x)


def abs(x: TensorLike) -> Tensor:
    return apply(_absolute, as_tensor(x))


def sqrt(x: TensorLike) -> Tensor:
    return apply(_sqrt, as_floating(x))


def exp(x: TensorLike) -> Tensor:
    return apply(_exp, as_floating(x))


def log(x: TensorLike) -> Tensor:
    """The natural logarithm."""
    return apply(_log, as_floating(x))


def tanh(x: TensorLike) -> Tensor:
    return apply(_tanh, as_floating(x))


def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> Tensor:
    """`x` where the bool `condition` holds, and `y` elsewhere."""
    chosen, other = _pair(x, y)
    if is_tensor(condition) and not (is_tensor(x) or is_tensor(y)):
        chosen, other = chosen.to(condition.device), other.to(condition.device)
    mask = as_tensor(condition, like=chosen)
    if mask.dtype != BOOL:
        raise DTypeError(f"where expects a bool condition, got {mask.dtype}; compare it: != 0")
    return apply(_where, mask, chosen, other)


def less(x: TensorLike, y: TensorLike) -> Tensor:
    return apply(_less, *_pair(x, y))


def less_equal(x: TensorLike, y: TensorLike) -> Tensor:
    return apply(_less_equal, *_pair(x, y))


def equal(x: TensorLike, y: TensorLike) -> Tensor:
    return apply(_equal, *_pair(x, y))


def not_equal(x: TensorLike, y: TensorLike) -> Tensor:
    return apply(_not_equal, *_pair(x, y))


def isfinite(x: TensorLike) -> Tensor:
    return apply(_isfinite, as_floating(x))


def isnan(x: TensorLike) -> Tensor:
    x = as_tensor(x)
    return not_equal(x, x)


def bitwise_and(x: TensorLike, y: TensorLike) -> Tensor:
    return _bitwise(_and, x, y)


def bitwise_or(x: TensorLike, y: TensorLike) -> Tensor:
    return _bitwise(_or, x, y)


def bitwise_xor(x: TensorLike, y: TensorLike) -> Tensor:
    return _bitwise(_xor, x, y)


def invert(x: TensorLike) -> Tensor:
    return _bitwise(_invert, x)


def right_shift(x: TensorLike, bits: int) -> Tensor:
    """Integers shifted right by a number of bits that is less than their width."""
    x = as_tensor(x)
    if x.dtype == BOOL or not 0 <= bits < 8 * x.dtype.itemsize:
        raise DTypeError(f"a {x.dtype} tensor cannot be shifted by {bits} bits")
    return _bitwise(_right_shift, x, bits)
