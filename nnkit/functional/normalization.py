"""Normalizations. Those of 16-bit tensors are computed in float32."""

from collections.abc import Sequence
from math import prod

import numpy as np

from nnkit.autograd.conversion import cast, widen
from nnkit.autograd.dispatch import attach
from nnkit.autograd.fusing import fused, heavy
from nnkit.autograd.operands import TensorLike, as_floating, unify
from nnkit.autograd.ops.reductions import count_along, root_mean_square
from nnkit.autograd.ops.shapes import Ints, as_shape
from nnkit.autograd.records import Record
from nnkit.autograd.tensor import Tensor
from nnkit.errors import ShapeError
from nnkit.functional.arguments import require_multiple
from nnkit.graph.primitives import Shape


@fused
def layer_norm(
    x: TensorLike,
    normalized_shape: Ints,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives the trailing axes mean 0 and variance 1, then scales and shifts them."""
    shape = as_shape(normalized_shape)
    x, weight, bias = with_affine(x, weight, bias, shape)
    y = standardized(widen(x), _trailing_axes(x, shape), eps)
    return cast(affine(y, weight, bias), x.dtype)


@fused
def rms_norm(
    x: TensorLike,
    normalized_shape: Ints,
    weight: TensorLike | None = None,
    eps: float | None = None,
) -> Tensor:
    """Gives the trailing axes a mean square of 1, then scales them.

    `eps` defaults to the machine epsilon of float32, or of float64 for such input.
    """
    shape = as_shape(normalized_shape)
    x, weight, _ = with_affine(x, weight, None, shape)
    wide = widen(x)
    eps = float(np.finfo(wide.dtype).eps) if eps is None else eps
    y = standardized(wide, _trailing_axes(x, shape), eps, centered=False)
    return cast(affine(y, weight, None), x.dtype)


@heavy
def group_norm(
    x: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each group of channels in each sample of `x`, which is `(batch, channels, ...)`.

    `weight` and `bias` have one value for each channel.
    """
    x, weight, bias = with_channel_affine(x, weight, bias)
    batch, channels, *rest = x.shape
    require_multiple("the number of channels", channels, "num_groups", num_groups)
    groups = widen(x).reshape(batch, num_groups, channels // num_groups * prod(rest))
    y = standardized(groups, (2,), eps).reshape(x.shape)
    return cast(channel_affine(y, weight, bias), x.dtype)


def standardized(x: Tensor, axes: Sequence[int], eps: float, centered: bool = True) -> Tensor:
    """`x`, less its mean if `centered`, over its root mean square.

    Its own gradient rule takes its sums in one sweep, and squares no large value.
    """
    count = count_along(x, axes)

    def with_factor(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x - x.mean(axes, keepdims=True) if centered else x
        factor = 1 / root_mean_square(x, axes, count, eps)
        return x * factor, factor

    def forward(x: Tensor) -> Tensor:
        return with_factor(x)[0]

    def pull(record: Record, g: Tensor, wanted: Sequence[int]) -> list[Tensor]:
        y, factor = with_factor(record.operand(0))
        shift, slope = (term.mean(axes, keepdims=True) for term in (g, g * y))
        return [((g - shift if centered else g) - y * slope) * factor]

    return attach("standardize", forward, pull, [x], forward(x.detach()))


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def channel_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    weight, bias = (None if v is None else along_channels(v, x) for v in (weight, bias))
    return affine(x, weight, bias)


def along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(vector.size, *[1] * (x.ndim - 2))


def with_affine(
    x: TensorLike, weight: TensorLike | None, bias: TensorLike | None, shape: Shape | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The three in one floating dtype. The last two must have `shape`, if that is given."""
    x, *given = unify(x, *(value for value in (weight, bias) if value is not None))
    for tensor in given:
        if shape not in (None, tensor.shape):
            raise ShapeError(f"expected a weight and bias of shape {shape}, got {tensor.shape}")
    return as_floating(x), None if weight is None else given[0], None if bias is None else given[-1]


def with_channel_affine(
    x: TensorLike, weight: TensorLike | None, bias: TensorLike | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    x, weight, bias = with_affine(x, weight, bias, None)
    require_channels(x, weight, bias)
    return x, weight, bias


def require_channels(x: Tensor, *vectors: Tensor | None) -> None:
    if x.ndim < 2:
        raise ShapeError(f"expected an input of shape (batch, channels, ...), got {x.shape}")
    for vector in vectors:
        if vector is not None and vector.shape != x.shape[1:2]:
            raise ShapeError(
                f"the input {x.shape} has {x.shape[1]} channels on axis 1, but the norm's values "
                f"have shape {vector.shape}; its size must equal the channels of what comes before"
            )


def _trailing_axes(x: Tensor, shape: Shape) -> range:
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"expected an input whose shape ends in {shape}, got {x.shape}")
    return range(-len(shape), 0)
