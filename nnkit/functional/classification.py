"""Losses over an axis of classes. They are computed, and returned, in float32 or wider."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from numpy.typing import NDArray

from nnkit.autograd.conversion import cast, widen
from nnkit.autograd.dispatch import check
from nnkit.autograd.fusing import fused
from nnkit.autograd.modes import modes
from nnkit.autograd.operands import TensorLike, as_tensor, is_tensor
from nnkit.autograd.ops.creation import arange, full
from nnkit.autograd.ops.gathering import take_checked
from nnkit.autograd.ops.logic import where
from nnkit.autograd.tensor import Tensor
from nnkit.errors import DTypeError, OutOfRangeError, ShapeError
from nnkit.functional.activations import below_zero
from nnkit.functional.arguments import require_probability
from nnkit.functional.losses import Reduction, reduce_losses
from nnkit.graph.dtypes import INT64

P = ParamSpec("P")


class _Classes:
    """The scores of a batch, with what is known about their axis of classes."""

    def __init__(self, input: TensorLike, target: TensorLike, weight: TensorLike | None) -> None:
        self.scores = scores = widen(as_tensor(input, like=target if is_tensor(target) else None))
        self.target = as_tensor(target, like=scores)
        self.axis = 1 if scores.ndim > 1 else 0
        if not scores.shape or scores.shape[self.axis] == 0:
            raise ShapeError(f"expected scores with an axis of classes, got shape {scores.shape}")
        self.count = scores.shape[self.axis]
        self.weight = None if weight is None else as_tensor(weight, like=scores)
        if self.weight is not None:
            if self.weight.shape != (self.count,):
                raise ShapeError(f"expected {self.count} class weights, got {self.weight.shape}")
            self.weight = self.along(self.weight)

    def along(self, vector: Tensor) -> Tensor:
        later = self.scores.ndim - self.axis - 1
        return vector.reshape(self.count, *[1] * later) if later else vector

    def total(self, values: Tensor) -> Tensor:
        return values.sum(self.axis, keepdims=True)

    def pick(
        self, values: Tensor, ignore_index: int, by_index: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The value at each label, whether that label counts, and with what weight.

        Picking by index reads less; picking by comparison fuses with work on the whole row.
        """
        labels = _checked_labels(self.target, self.scores, self.axis, ignore_index)
        counted = mass = labels != ignore_index
        chosen = labels == self.along(arange(self.count, device=labels.device))
        if self.weight is not None:
            mass = self.total(where(chosen & counted, self.weight, 0))
        if by_index:
            picked = take_checked(values, where(counted, labels, 0), self.axis)
            return where(counted, picked, 0), counted, mass
        return self.total(where(chosen, values, 0)), counted, mass

    def reduce(self, losses: Tensor, reduction: Reduction, mass: Tensor | None) -> Tensor:
        if reduction == "none":
            return losses.squeeze(self.axis)
        return reduce_losses(losses, reduction, None if mass is None else mass.sum())


def _counted(loss: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Tells `fit` and `evaluate` what a mean was taken over."""

    @wraps(loss)
    def counted(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        value = loss(*args, **kwargs)
        if modes.on_mean is None or kwargs.get("reduction", "mean") != "mean":
            return value
        return modes.on_mean(value, _count(value, *args, **kwargs))

    return counted


def _count(
    mean: Tensor,
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: Any = -100,
    **others: Any,
) -> Tensor:
    """The divisor of a loss that has accepted these arguments."""
    target = as_tensor(target, like=mean)
    if target.is_floating:
        positions = target.size // target.shape[1 if target.ndim > 1 else 0]
        return full((), positions, INT64, mean.device)
    return _mass(target, None if weight is None else as_tensor(weight, like=mean), ignore_index)


@fused
def _mass(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    labels = cast(target, INT64)
    counted = labels != ignore_index
    if weight is None:
        return counted.sum()
    return where(counted, widen(weight.detach())[where(counted, labels, 0)], 0).sum()


@_counted
@fused
def nll_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """`cross_entropy` with integer labels, for an input that holds log-probabilities already."""
    classes = _Classes(input, target, weight)
    picked, _, mass = classes.pick(classes.scores, ignore_index, by_index=True)
    losses = -picked if weight is None else -picked * mass
    return classes.reduce(losses, reduction, mass)


@_counted
@fused
def cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The negative log-probability of `target` under the softmax of the logits `input`.

    Logits have shape `(classes,)` or `(batch, classes, ...)`. The target holds integer labels, in
    that shape less the class axis, or probabilities in the logits' shape. `weight` has one value
    per class. The mean is over the labels that are not `ignore_index`, and is 0 if there are none.
    Raises `OutOfRangeError` for any other label outside the classes.
    """
    require_probability("label_smoothing", label_smoothing)
    classes = _Classes(input, target, weight)
    shifted = below_zero(classes.scores, classes.axis)
    log_total = classes.total(shifted.exp()).log()

    def loss_under(shares: Tensor) -> Tensor:
        """For each class's share in the target. One of 0 counts for nothing, even against -inf."""
        shares = shares if classes.weight is None else shares * classes.weight
        surprise = where((shares == 0) & (shifted == -math.inf), 0, log_total - shifted)
        return classes.total(shares * surprise)

    counted = mass = None
    if classes.target.is_floating and classes.target.shape == shifted.shape:
        losses = loss_under(classes.target)
    else:
        picked, counted, mass = classes.pick(shifted, ignore_index, by_index=False)
        losses = log_total - picked if weight is None else (log_total - picked) * mass
    if label_smoothing:
        even = loss_under(full((), 1 / classes.count, shifted.dtype, shifted.device))
        losses = losses * (1 - label_smoothing) + even * label_smoothing
    return classes.reduce(losses if counted is None else where(counted, losses, 0), reduction, mass)


def _checked_labels(target: Tensor, logits: Tensor, axis: int, ignore_index: int) -> Tensor:
    """The labels as int64, with an axis of size 1 where the logits have their classes."""
    classes = logits.shape[axis]
    expected = logits.shape[:axis] + logits.shape[axis + 1 :]
    if target.shape != expected:
        raise ShapeError(
            f"for logits of shape {logits.shape}, with classes on axis {axis}, expected labels of "
            f"shape {expected} or floating probabilities; got {target.dtype}{list(target.shape)}"
        )
    if target.dtype.kind not in "iu":
        raise DTypeError(f'expected integer labels, got {target.dtype}; use .astype("int64")')

    def failure(values: NDArray[Any]) -> OutOfRangeError:
        wrong = values[((values < 0) | (values >= classes)) & (values != ignore_index)]
        return OutOfRangeError(
            f"label {wrong[0]} is out of range for {classes} classes; "
            f"labels must be from 0 to {classes - 1}, or the ignore_index {ignore_index}"
        )

    labels = cast(target, INT64)
    check((((labels >= 0) & (labels < classes)) | (labels == ignore_index)).all(), failure, labels)
    return labels.expand_dims(axis)
