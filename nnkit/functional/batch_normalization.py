"""Batch normalization, and the update of its running statistics."""

from nnkit.autograd.conversion import cast, widen
from nnkit.autograd.fusing import fused, heavy
from nnkit.autograd.operands import TensorLike, as_tensor, is_tensor
from nnkit.autograd.ops.joining import stack
from nnkit.autograd.ops.logic import where
from nnkit.autograd.ops.reductions import sum_of_squares
from nnkit.autograd.tensor import Tensor
from nnkit.autograd.variable import Variable
from nnkit.errors import ArgumentError, DTypeError, ShapeError
from nnkit.functional.arguments import require_probability
from nnkit.functional.normalization import (
    along_channels,
    channel_affine,
    require_channels,
    standardized,
    with_channel_affine,
)


def batch_norm(
    x: TensorLike,
    running_mean: TensorLike | None,
    running_var: TensorLike | None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    num_batches_tracked: Variable | None = None,
) -> Tensor:
    """Normalizes each channel of `x`, which is `(batch, channels, ...)`, then scales and shifts it.

    In `training` it uses the batch's own statistics, and moves the running ones, if these buffers
    are given, by `momentum` towards them. None keeps the plain average of `num_batches_tracked`
    batches. A batch whose statistics are not finite moves nothing and is not counted.
    """
    if weight is None and bias is None and is_tensor(running_mean):
        x = as_tensor(x, like=running_mean)
    x, weight, bias = with_channel_affine(x, weight, bias)
    if not training:
        if running_mean is None or running_var is None:
            raise ArgumentError("expected running_mean and running_var, or training=True")
        return _by_statistics(x, running_mean, running_var, weight, bias, eps)
    if x.size == x.shape[1]:
        raise ShapeError(
            f"training needs more than one value per channel, got shape {x.shape}; "
            "pass drop_last=True to Batches if this is the last batch of an epoch, or call eval() "
            "to predict"
        )
    y = _by_batch(x, weight, bias, eps)
    if running_mean is not None or running_var is not None:
        if not (isinstance(running_mean, Variable) and isinstance(running_var, Variable)):
            raise DTypeError("training assigns to running_mean and running_var; pass two Buffers")
        _track(x.detach(), running_mean, running_var, momentum, num_batches_tracked)
    return y


def _batch_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


@heavy
def _by_batch(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    y = standardized(widen(x), _batch_axes(x), eps)
    return cast(channel_affine(y, weight, bias), x.dtype)


@heavy
def _by_statistics(
    x: Tensor,
    mean: TensorLike,
    variance: TensorLike,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    wide = widen(x)
    mean, variance = (widen(as_tensor(vector, like=wide)) for vector in (mean, variance))
    require_channels(x, mean, variance)
    y = (wide - along_channels(mean, x)) * (1 / (along_channels(variance, x) + eps).sqrt())
    return cast(channel_affine(y, weight, bias), x.dtype)


def _track(
    x: Tensor, mean: Variable, variance: Variable, momentum: float | None, count: Variable | None
) -> None:
    require_channels(x, mean, variance)
    share: Tensor | float
    if momentum is not None:
        require_probability("momentum", share := momentum)
    elif count is not None:
        share = 1 / cast(count + 1, widen(mean).dtype)
    else:
        raise ArgumentError("momentum=None averages over all batches; pass num_batches_tracked")
    moved = _moved(x, mean, variance, share)
    mean.assign(moved[0])
    variance.assign(moved[1])
    if count is not None:
        count.assign(_counted(count, moved))


@heavy
def _moved(x: Tensor, mean: Tensor, variance: Tensor, share: Tensor | float) -> Tensor:
    """The next running mean and unbiased variance, and a row of ones if they moved at all.

    A compiled step shares the sums of `_by_batch`.
    """
    wide, axes = widen(x), _batch_axes(x)
    center = wide.mean(axes, keepdims=True)
    spread = sum_of_squares(wide - center, axes) / (x.size // x.shape[1] - 1)
    batch = [cast(v.flatten(), variance.dtype) for v in (center, spread)]
    finite = (batch[0].isfinite() & batch[1].isfinite()).all()
    rows = [
        where(finite, old * (1 - share) + new * share, old)
        for old, new in zip((mean, variance), batch, strict=True)
    ]
    return stack([*rows, finite.broadcast_to(mean.shape)])


@fused
def _counted(count: Tensor, moved: Tensor) -> Tensor:
    return count + moved[2].all()
