"""Activation functions. Those of 16-bit tensors are computed in float32.

`inplace` is accepted for code that was written for PyTorch, and does nothing: tensors are values.
"""

import math
from typing import Literal, Never

from nnkit.autograd.conversion import cast, widen
from nnkit.autograd.fusing import from_result, fused
from nnkit.autograd.operands import TensorLike, as_floating, as_tensor, unify
from nnkit.autograd.ops import arithmetic
from nnkit.autograd.ops.elementary import log1p_exp
from nnkit.autograd.ops.logic import where
from nnkit.autograd.tensor import Tensor
from nnkit.errors import ArgumentError, ShapeError, hints


def relu(x: TensorLike, inplace: bool = False) -> Tensor:
    """`max(x, 0)`, with gradient 0 at 0."""
    return arithmetic.relu(x)


@fused
def leaky_relu(x: TensorLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `x * negative_slope` elsewhere."""
    x = as_floating(x)
    return where(x > 0, x, x * negative_slope)


@fused
def prelu(x: TensorLike, weight: TensorLike) -> Tensor:
    """`leaky_relu` with a learned slope: one for all, or one for each channel along axis 1."""
    x, weight = unify(x, weight)
    if weight.size != 1 and weight.shape != x.shape[1:2]:
        raise ShapeError(f"expected one slope, or one per channel of {x.shape}; got {weight.shape}")
    slopes = weight.reshape(() if weight.size == 1 else (weight.size, *[1] * (x.ndim - 2)))
    return where(x > 0, x, x * slopes)


@fused
def elu(x: TensorLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""
    x = as_floating(x)
    positive = x > 0
    return where(positive, x, where(positive, 0, x).expm1() * alpha)


@fused
def gelu(x: TensorLike, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x` times the normal distribution's cumulative probability, exactly or by way of tanh."""
    x = as_floating(x)
    wide = widen(x)
    if approximate == "none":
        gate = (wide * math.sqrt(0.5)).erf() * 0.5 + 0.5
    elif approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
        scale = math.sqrt(8 / math.pi)
        gate = (wide * (wide * wide * (0.044715 * scale) + scale)).sigmoid()
    else:
        raise ArgumentError(f'expected approximate to be "none" or "tanh", got {approximate!r}')
    return cast(wide * gate, x.dtype)


@fused
def silu(x: TensorLike, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    x = as_floating(x)
    wide = widen(x)
    return cast(wide * wide.sigmoid(), x.dtype)


@fused
def softplus(x: TensorLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`; just `x` where `beta * x` is above the threshold."""
    x = as_floating(x)
    scaled = widen(x) if beta == 1 else widen(x) * beta
    smooth = log1p_exp(scaled) if beta == 1 else log1p_exp(scaled) / beta
    return where(scaled > threshold, x, cast(smooth, x.dtype))


@fused
def log_sigmoid(x: TensorLike) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return -log1p_exp(-as_floating(x))


@fused
def clipped_relu(x: TensorLike, ceiling: float = 1.0) -> Tensor:
    """`x` held between 0 and the ceiling, with gradient 0 at both."""
    x = as_tensor(x)
    return where(x >= ceiling, ceiling, relu(x))


@fused
def squared_clipped_relu(x: TensorLike, ceiling: float = 1.0) -> Tensor:
    """The square of `x` clipped to between 0 and `ceiling`."""
    return clipped_relu(x, ceiling).square()


def relu6(x: TensorLike, inplace: bool = False) -> Tensor:
    """`x` clipped to between 0 and 6."""
    return clipped_relu(x, 6)


@fused
def hardtanh(
    x: TensorLike, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`x` held between the bounds, with gradient 0 at both."""
    if min_val > max_val:
        raise ArgumentError(f"expected min_val up to max_val, got {min_val} and {max_val}")
    x = as_floating(x)
    return where(x >= max_val, max_val, where(x <= min_val, min_val, x))


@fused
def hardsigmoid(x: TensorLike, inplace: bool = False) -> Tensor:
    """Rises in a straight line from 0 at -3 to 1 at 3."""
    x = as_floating(x)
    return cast(relu6(widen(x) + 3) / 6, x.dtype)


@fused
def hardswish(x: TensorLike, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    x = as_floating(x)
    wide = widen(x)
    return cast(wide * hardsigmoid(wide), x.dtype)


@fused
def mish(x: TensorLike, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    x = as_floating(x)
    wide = widen(x)
    return cast(wide * log1p_exp(wide).tanh(), x.dtype)


@fused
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


@fused
def _softmax(x: Tensor, axis: int) -> Tensor:
    weights = below_zero(widen(x), axis).exp()
    return cast(weights * (1 / weights.sum(axis, keepdims=True)), x.dtype)


@fused
def softmax_gradient(g: Tensor, out: Tensor, axis: int) -> Tensor:
    g, out = widen(g), widen(out)
    return out * (g - (g * out).sum(axis, keepdims=True))


def log_softmax(x: TensorLike, axis: int = -1, **unknown: Never) -> Tensor:
    """The logarithm of `softmax`, finite even where that rounds to zero."""
    if unknown:
        hints.refuse_keywords("log_softmax", unknown)
    return from_result("log_softmax", _log_softmax, _log_softmax_gradient, as_floating(x), axis)


@fused
def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = below_zero(widen(x), axis)
    return cast(shifted - shifted.exp().sum(axis, keepdims=True).log(), x.dtype)


@fused
def _log_softmax_gradient(g: Tensor, out: Tensor, axis: int) -> Tensor:
    return widen(g) - widen(out).exp() * widen(g).sum(axis, keepdims=True)


def below_zero(x: Tensor, axis: int) -> Tensor:
    """Shifts `x` so that `exp` cannot overflow. The shift cancels, so it needs no gradient."""
    return x - x.detach().max(axis, keepdims=True) if x.size else x
