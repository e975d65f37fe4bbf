"""Activation functions. Those of 16-bit tensors are computed in float32.

`inplace` is accepted for code that was written for PyTorch, and does nothing: tensors are values.
"""

import math
from collections.abc import Callable
from typing import Literal, Never

from nnkit.autograd.tensor import Tensor
from nnkit.core.composite import composite, from_result
from nnkit.core.conversion import cast, widen
from nnkit.core.dispatch import apply
from nnkit.core.promotion import TensorLike, as_floating, as_tensor, pair, unify
from nnkit.core.tape import Op
from nnkit.errors import ArgumentError, ShapeError, hints
from nnkit.graph import primitives
from nnkit.ops import arithmetic
from nnkit.ops.elementary import log1p_exp
from nnkit.ops.logic import where
from nnkit.ops.reductions import log_sum_exp_below_zero

_SATURATED = 1000.0  # from here on, each gate is exactly 0 or 1 and has slope 0

# These bounds only keep infinity from meeting a factor of 0, so gradients pass straight through.
_at_least = Op(primitives.maximum, lambda g: g, None)
_at_most = Op(primitives.minimum, lambda g: g, None)
_gating = Op(primitives.multiply, lambda g, y: g * y, lambda g, x: g * _capped(x))


def _capped(x: Tensor) -> Tensor:
    return apply(_at_most, *pair(x, _SATURATED))


def _gated(x: TensorLike, gate: Callable[[Tensor], Tensor]) -> Tensor:
    """`x * gate(x)`, with its limits at both infinities, for a gate that rises from 0 to 1."""
    x = as_floating(x)
    wide = apply(_at_least, *pair(widen(x), -_SATURATED))
    return cast(apply(_gating, wide, gate(wide)), x.dtype)


def relu(x: TensorLike, inplace: bool = False) -> Tensor:
    """`max(x, 0)`, with gradient 0 at 0."""
    return arithmetic.relu(x)


@composite
def leaky_relu(x: TensorLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `x * negative_slope` elsewhere."""
    x = as_floating(x)
    return where(x > 0, x, x * negative_slope) if negative_slope else relu(x)


@composite
def prelu(x: TensorLike, weight: TensorLike) -> Tensor:
    """`leaky_relu` with a learned slope: one for all, or one for each channel along axis 1."""
    x, weight = unify(x, weight)
    if weight.size != 1 and weight.shape != x.shape[1:2]:
        raise ShapeError(f"expected one slope, or one per channel of {x.shape}; got {weight.shape}")
    slopes = weight.reshape(() if weight.size == 1 else (weight.size, *[1] * (x.ndim - 2)))
    positive = x > 0
    return where(positive, x, where(positive, 0, x) * slopes)


@composite
def elu(x: TensorLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""
    x = as_floating(x)
    positive = x > 0
    return where(positive, x, where(positive, 0, x).expm1() * alpha)


@composite
def gelu(x: TensorLike, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x` times the normal distribution's cumulative probability, exactly or by way of tanh."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f'expected approximate to be "none" or "tanh", got {approximate!r}')
    return _gated(x, _normal_cdf if approximate == "none" else _normal_cdf_by_tanh)


def _normal_cdf(x: Tensor) -> Tensor:
    return (x * math.sqrt(0.5)).erf() * 0.5 + 0.5


def _normal_cdf_by_tanh(x: Tensor) -> Tensor:
    x, scale = _capped(x), math.sqrt(8 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
    return (x * (x * x * (0.044715 * scale) + scale)).sigmoid()


@composite
def silu(x: TensorLike, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return _gated(x, Tensor.sigmoid)


@composite
def softplus(x: TensorLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`; just `x` where `beta * x` is above the threshold."""
    x = as_floating(x)
    scaled = widen(x) if beta == 1 else widen(x) * beta
    smooth = log1p_exp(scaled) if beta == 1 else log1p_exp(scaled) / beta
    return where(scaled > threshold, x, cast(smooth, x.dtype))


@composite
def log_sigmoid(x: TensorLike) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return -log1p_exp(-as_floating(x))


@composite
def clipped_relu(x: TensorLike, ceiling: float = 1.0) -> Tensor:
    """`x` held between 0 and the ceiling, with gradient 0 at both."""
    x = as_tensor(x)
    return where(x >= ceiling, ceiling, relu(x))


@composite
def squared_clipped_relu(x: TensorLike, ceiling: float = 1.0) -> Tensor:
    """The square of `x` clipped to between 0 and `ceiling`."""
    return clipped_relu(x, ceiling).square()


def relu6(x: TensorLike, inplace: bool = False) -> Tensor:
    """`x` clipped to between 0 and 6."""
    return clipped_relu(x, 6)


@composite
def hardtanh(
    x: TensorLike, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`x` held between the bounds, with gradient 0 at both."""
    if min_val > max_val:
        raise ArgumentError(f"expected min_val up to max_val, got {min_val} and {max_val}")
    x = as_floating(x)
    return where(x >= max_val, max_val, where(x <= min_val, min_val, x))


@composite
def hardsigmoid(x: TensorLike, inplace: bool = False) -> Tensor:
    """Rises in a straight line from 0 at -3 to 1 at 3."""
    x = as_floating(x)
    return cast(relu6(widen(x) + 3) / 6, x.dtype)


@composite
def hardswish(x: TensorLike, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return _gated(x, hardsigmoid)


@composite
def mish(x: TensorLike, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return _gated(x, lambda x: log1p_exp(x).tanh())


@composite
def glu(x: TensorLike, axis: int = -1) -> Tensor:
    """The first half of `x` along `axis`, times the sigmoid of the second."""
    x = as_floating(x)
    value, gate = widen(x).split(sections=2, axis=axis)
    return cast(value * gate.sigmoid(), x.dtype)


def softmax(x: TensorLike, axis: int = -1, **unknown: Never) -> Tensor:
    """Probabilities in proportion to `exp(x)` along `axis`."""
    if unknown:
        hints.refuse_keywords("softmax", unknown)
    return from_result("softmax", _softmax, softmax_gradient, as_floating(x), axis)


@composite(name="softmax")
def _softmax(x: Tensor, axis: int) -> Tensor:
    weights = below_zero(widen(x), axis).exp()
    return cast(weights * (1 / weights.sum(axis, keepdims=True)), x.dtype)


@composite(name="softmax_gradient")
def softmax_gradient(g: Tensor, out: Tensor, axis: int) -> Tensor:
    g, out = widen(g), widen(out)
    return out * (g - (g * out).sum(axis, keepdims=True))


def log_softmax(x: TensorLike, axis: int = -1, **unknown: Never) -> Tensor:
    """The logarithm of `softmax`, finite even where that rounds to zero."""
    if unknown:
        hints.refuse_keywords("log_softmax", unknown)
    return from_result("log_softmax", _log_softmax, _log_softmax_gradient, as_floating(x), axis)


@composite(name="log_softmax")
def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = below_zero(widen(x), axis)
    return cast(shifted - log_sum_exp_below_zero(shifted, axis), x.dtype)


@composite(name="log_softmax_gradient")
def _log_softmax_gradient(g: Tensor, out: Tensor, axis: int) -> Tensor:
    g, out = widen(g), widen(out)
    total = g.sum(axis, keepdims=True)
    # A probability near 1 rounds to it, so the likeliest class uses its distance from 1.
    distance = (out.max(axis, keepdims=True) if out.size else total).expm1()
    return where(out > -0.5, g - total - distance * total, g - out.exp() * total)


def below_zero(x: Tensor, axis: int) -> Tensor:
    """Shifts `x` so that `exp` cannot overflow. The shift cancels, so it needs no gradient."""
    return x - x.detach().max(axis, keepdims=True) if x.size else x
