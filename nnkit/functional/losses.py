"""Losses between two tensors of one shape. They are computed, and returned, in float32 or wider."""

import math
from typing import Literal, TypeAlias

from nnkit.autograd.tensor import Tensor
from nnkit.core.composite import composite
from nnkit.core.conversion import widen
from nnkit.core.dispatch import check
from nnkit.core.promotion import TensorLike, as_tensor, is_tensor, unify
from nnkit.errors import ArgumentError, ShapeError
from nnkit.ops.elementary import log1p_exp
from nnkit.ops.logic import where
from nnkit.ops.reductions import root_mean_square
from nnkit.ops.shapes import broadcast_to

Reduction: TypeAlias = Literal["mean", "sum", "none"]

_STEEPEST = 1e12  # stands in for the infinite slope of a logarithm at 0


def reduce_losses(losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    """The mean is over `count` if that is given, and is 0 if that is."""
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / where(count == 0, 1, count)
    if reduction == "sum":
        return losses.sum()
    if reduction == "none":
        return losses
    raise ArgumentError(f'expected the reduction "mean", "sum" or "none", got {reduction!r}')


def _matched(input: TensorLike, target: TensorLike) -> tuple[Tensor, Tensor]:
    input, target = unify(*[widen(x) if is_tensor(x) else x for x in (input, target)])
    if input.shape != target.shape:
        raise ShapeError(
            f"expected a target of the input's shape {input.shape}, got {target.shape}; if they "
            "differ only by axes of size 1, write target.reshape(input.shape)"
        )
    return widen(input), widen(target)


def weighted(losses: Tensor, weight: TensorLike | None) -> Tensor:
    """Each loss times its weight. A weight of 0 makes even an infinite loss count for nothing."""
    if weight is None:
        return losses
    weight = broadcast_to(as_tensor(weight, like=losses), losses.shape)
    return where((weight == 0) & (losses == math.inf), 0, losses) * weight


@composite
def mse_loss(input: TensorLike, target: TensorLike, reduction: Reduction = "mean") -> Tensor:
    """The squared difference."""
    input, target = _matched(input, target)
    return reduce_losses((input - target).square(), reduction)


@composite
def rmse_loss(input: TensorLike, target: TensorLike) -> Tensor:
    """The root of the mean squared difference. Its gradient is 0 at a perfect fit."""
    input, target = _matched(input, target)
    return root_mean_square(input - target, range(input.ndim), input.size).reshape(())


@composite
def l1_loss(input: TensorLike, target: TensorLike, reduction: Reduction = "mean") -> Tensor:
    """The absolute difference."""
    input, target = _matched(input, target)
    return reduce_losses(abs(input - target), reduction)


def _huber(input: TensorLike, target: TensorLike, delta: float) -> Tensor:
    if not delta > 0:
        raise ArgumentError(f"expected a threshold above 0, got {delta}")
    input, target = _matched(input, target)
    difference = input - target
    near = difference.clip(-delta, delta)
    return near * (difference - 0.5 * near)


@composite
def huber_loss(
    input: TensorLike, target: TensorLike, reduction: Reduction = "mean", delta: float = 1.0
) -> Tensor:
    """Half the squared difference up to `delta`, and linear with slope `delta` beyond."""
    return reduce_losses(_huber(input, target, delta), reduction)


@composite
def smooth_l1_loss(
    input: TensorLike, target: TensorLike, reduction: Reduction = "mean", beta: float = 1.0
) -> Tensor:
    """`huber_loss` divided by its threshold, so that the slope is 1."""
    if beta == 0:
        return l1_loss(input, target, reduction)
    return reduce_losses(_huber(input, target, beta), reduction) / beta


@composite
def binary_cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """For probabilities. A logarithm counts as -100 at the least, so the loss is finite."""
    input, target = _matched(input, target)
    check(
        ((input >= 0) & (input <= 1) & (target >= 0) & (target <= 1)).all(),
        lambda: ArgumentError(
            "expected an input and a target between 0 and 1; "
            "for logits, use binary_cross_entropy_with_logits"
        ),
    )
    one, zero = input == 1, input == 0
    if_true = where(zero, input * _STEEPEST - 100, where(zero, 1, input).log().clip(-100))
    if_false = where(one, (1 - input) * _STEEPEST - 100, where(one, 0, -input).log1p())
    return reduce_losses(weighted((target - 1) * if_false - target * if_true, weight), reduction)


@composite
def binary_cross_entropy_with_logits(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    reduction: Reduction = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, accurate for logits of any size."""
    input, target = _matched(input, target)
    if_true = weighted(weighted(log1p_exp(-input), target), pos_weight)
    if_false = weighted(log1p_exp(input), 1 - target)
    return reduce_losses(weighted(if_true + if_false, weight), reduction)


@composite
def kl_div(
    input: TensorLike,
    target: TensorLike,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)`, for log-probabilities as `input`.

    As in PyTorch, `"mean"` is over all elements; `"batchmean"` gives the divergence per sample.
    """
    input, target = _matched(input, target)
    shares = target.exp() if log_target else target
    absent = shares == 0
    logs = target if log_target else where(absent, 1, target).log()
    losses = shares * (where(absent, 0, logs) - where(absent, 0, input))
    if reduction == "batchmean":
        return losses.sum() / (losses.shape or (1,))[0]
    return reduce_losses(losses, reduction)
