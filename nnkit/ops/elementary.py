"""Roots, exponentials, logs, circular, hyperbolic and gamma functions. Integers give float32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from nnkit.core.composite import composite
from nnkit.core.conversion import cast, snapshot, widen
from nnkit.core.dispatch import apply
from nnkit.core.promotion import TensorLike, as_floating, as_tensor, pair
from nnkit.core.tape import Op, Rule
from nnkit.graph import primitives
from nnkit.graph.dtypes import largest
from nnkit.graph.primitives import BERNOULLI, GAMMA_SHIFT, Primitive, horner
from nnkit.ops.arithmetic import floating_pair, maximum
from nnkit.ops.logic import isnan, where

if TYPE_CHECKING:
    from nnkit.autograd.tensor import Tensor


def _function(primitive: Primitive, rule: Rule) -> Callable[[TensorLike], Tensor]:
    op = Op(primitive, rule)

    def function(x: TensorLike) -> Tensor:
        x = as_floating(x)
        dtype = x._data.dtype
        return apply(op, x) if dtype.itemsize > 2 else cast(apply(op, widen(x)), dtype)

    function.__name__ = function.__qualname__ = primitive.name
    function.__doc__ = f"`{primitive}` of each element."
    return function


sqrt = _function(primitives.sqrt, lambda g, out: g / (2 * out))
exp = _function(primitives.exp, lambda g, out: g * out)
expm1 = _function(primitives.expm1, lambda g, x: g * x.exp())
log = _function(primitives.log, lambda g, x: g / x)
log1p = _function(primitives.log1p, lambda g, x: g / (1 + x))
sin = _function(primitives.sin, lambda g, x: g * x.cos())
cos = _function(primitives.cos, lambda g, x: -g * x.sin())
tan = _function(primitives.tan, lambda g, out: g * (1 + out * out))
arcsin = _function(primitives.arcsin, lambda g, x: g / ((1 - x) * (1 + x)).sqrt())
arccos = _function(primitives.arccos, lambda g, x: -g / ((1 - x) * (1 + x)).sqrt())
arctan = _function(primitives.arctan, lambda g, x: g / (1 + x * x))
sinh = _function(primitives.sinh, lambda g, x: g * x.cosh())
cosh = _function(primitives.cosh, lambda g, x: g * x.sinh())
tanh = _function(primitives.tanh, lambda g, out: g * (1 - out * out))
arcsinh = _function(
    primitives.arcsinh, lambda g, x: g / where(abs(x) > 1e9, abs(x), (x * x + 1).sqrt())
)
arccosh = _function(primitives.arccosh, lambda g, x: g / ((x - 1).sqrt() * (x + 1).sqrt()))
arctanh = _function(primitives.arctanh, lambda g, x: g / ((1 - x) * (1 + x)))
erf = _function(primitives.erf, lambda g, x: g * (2 / math.sqrt(math.pi)) * (-x * x).exp())
sigmoid = _function(primitives.sigmoid, lambda g, out: g * out * (1 - out))
log1p_exp = _function(primitives.softplus, lambda g, x: g * x.sigmoid())

_arctan2 = Op(
    primitives.arctan2,
    lambda g, x, y: g * _over_radius_squared(y, x),
    lambda g, x, y: -g * _over_radius_squared(x, y),
)


def _over_radius_squared(x: Tensor, y: Tensor) -> Tensor:
    """`x / (x * x + y * y)`, scaled so that no square overflows or vanishes. 0 at the origin."""
    scale = maximum(abs(x), abs(y)).detach()
    at_origin = scale == 0
    scale = where(at_origin, 1, scale)
    x, y = x / scale, y / scale
    return x / where(at_origin, 1, x * x + y * y) / scale


@composite
def _trigamma(x: Tensor) -> Tensor:
    """By reflection, recurrence and its series, all in ops, so that every derivative follows."""
    is_negative = x < 0
    near = where(is_negative, 1 - x, x)
    inverse = 1 / (near + GAMMA_SHIFT)
    total = inverse * (1 + inverse / 2 + horner(inverse * inverse, BERNOULLI))
    for step in reversed(range(GAMMA_SHIFT)):
        total = total + (1 / (near + step)).square()
    pole = math.pi / sin(math.pi * where(is_negative, x - x.detach().round(), 0.5))
    return where(is_negative, pole.square() - total, total)


digamma = _function(primitives.digamma, lambda g, x: g * _trigamma(x))
lgamma = _function(primitives.lgamma, lambda g, x: g * digamma(x))


@composite
def arctan2(y: TensorLike, x: TensorLike) -> Tensor:
    """The angle of the point `(x, y)`, from -pi to pi."""
    return apply(_arctan2, *pair(*floating_pair(y, x)))


@composite
def rsqrt(x: TensorLike) -> Tensor:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@composite
def log2(x: TensorLike) -> Tensor:
    """The logarithm of each element to base 2."""
    return log(x) / math.log(2)


@composite
def log10(x: TensorLike) -> Tensor:
    """The logarithm of each element to base 10."""
    return log(x) / math.log(10)


@composite
def logaddexp(x: TensorLike, y: TensorLike) -> Tensor:
    """`log(exp(x) + exp(y))`, which does not overflow."""
    x, y = pair(*floating_pair(x, y))
    ahead = x > y
    high, low = widen(where(ahead, x, y)), widen(where(ahead, y, x))
    return cast(high + log1p_exp(low - where(abs(high) == math.inf, 0, high)), x.dtype)


@composite
def nan_to_num(
    x: TensorLike, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replaces NaN and the infinities; the latter by the dtype's extremes unless given."""
    x = as_tensor(x)
    if not x.is_floating:
        return snapshot(x)
    result = where(x == math.inf, largest(x.dtype) if posinf is None else posinf, x)
    result = where(x == -math.inf, -largest(x.dtype) if neginf is None else neginf, result)
    return where(isnan(x), nan, result)
