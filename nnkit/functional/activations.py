"""Activation functions."""

from nnkit.autograd.operands import TensorLike, as_floating, cast, widen
from nnkit.autograd.tensor import Tensor


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """Probabilities in proportion to `exp(x)` along `axis`."""
    x = as_floating(x)
    weights = below_zero(widen(x), axis).exp()
    return cast(weights / weights.sum(axis, keepdims=True), x.dtype)


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, finite even where that rounds to zero."""
    x = as_floating(x)
    shifted = below_zero(widen(x), axis)
    return cast(shifted - shifted.exp().sum(axis, keepdims=True).log(), x.dtype)


def below_zero(x: Tensor, axis: int) -> Tensor:
    """Shifts `x` so that `exp` cannot overflow. The shift cancels, so it needs no gradient."""
    return x - x.detach().max(axis, keepdims=True) if x.size else x
