"""The formulas of the layers, with their state as arguments."""

from nnkit.autograd import random
from nnkit.autograd.operands import TensorLike, as_floating, cast, snapshot, unify, widen
from nnkit.autograd.ops.elementwise import where
from nnkit.autograd.ops.products import product
from nnkit.autograd.ops.shapes import Ints, as_shape
from nnkit.autograd.tensor import Tensor
from nnkit.errors import ArgumentError, ShapeError


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`x @ weight.T + bias`, for `x` of shape `(..., in)` and `weight` of shape `(out, in)`."""
    x, weight, *biases = unify(x, weight) if bias is None else unify(x, weight, bias)
    if weight.ndim != 2 or any(bias.shape != weight.shape[:1] for bias in biases):
        shapes = " and ".join(str(tensor.shape) for tensor in (weight, *biases))
        raise ShapeError(f"expected a weight (out, in) and a bias (out,), got {shapes}")
    if x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"expected an input whose last axis has size {weight.shape[1]}, got shape {x.shape}; "
            "in_features must equal the width of what comes before"
        )
    y = product(x, weight, transposed=True)
    return y + biases[0] if biases else y


def layer_norm(
    x: TensorLike,
    normalized_shape: Ints,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives the trailing axes mean 0 and variance 1, then scales and shifts them."""
    x, *affine = unify(x, *(value for value in (weight, bias) if value is not None))
    x, shape = as_floating(x), as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"expected an input whose shape ends in {shape}, got {x.shape}")
    for tensor in affine:
        if tensor.shape != shape:
            raise ShapeError(f"expected a weight and bias of shape {shape}, got {tensor.shape}")
    axes = range(-len(shape), 0)
    wide = widen(x)
    centered = wide - wide.mean(axes, keepdims=True)
    variance = (centered * centered).mean(axes, keepdims=True)
    y = centered * (1 / (variance + eps).sqrt())
    if weight is not None:
        y = y * affine[0]
    if bias is not None:
        y = y + affine[-1]
    return cast(y, x.dtype)


def dropout(
    x: TensorLike,
    p: float = 0.5,
    training: bool = True,
    *,
    stream: random.RandomStream = random.rng,
) -> Tensor:
    """Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`."""
    require_probability("p", p)
    x = as_floating(x)
    if not training or p == 0:
        return snapshot(x)
    kept = stream.uniform(x.shape, x.device) >= p
    return where(kept, x * (1 / (1 - p) if p < 1 else 0), 0)


def require_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ArgumentError(f"expected {name} between 0 and 1, got {value}")
