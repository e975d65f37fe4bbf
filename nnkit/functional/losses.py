"""Losses. They are computed, and returned, in float32 or wider."""

import math
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from nnkit.autograd.dispatch import check
from nnkit.autograd.operands import TensorLike, as_tensor, cast, is_tensor, unify, widen
from nnkit.autograd.ops.creation import arange, full, ones
from nnkit.autograd.ops.elementwise import where
from nnkit.autograd.tensor import Tensor
from nnkit.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from nnkit.functional.activations import below_zero
from nnkit.functional.layers import require_probability
from nnkit.graph.dtypes import INT64

Reduction: TypeAlias = Literal["mean", "sum", "none"]


def mse_loss(input: TensorLike, target: TensorLike, reduction: Reduction = "mean") -> Tensor:
    """The squared difference of two tensors of the same shape."""
    input, target = unify(*(widen(x) if is_tensor(x) else x for x in (input, target)))
    if input.shape != target.shape:
        raise ShapeError(
            f"expected a target of the input's shape {input.shape}, got {target.shape}; reshape it"
        )
    difference = widen(input) - target
    return _reduce(difference * difference, reduction)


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
    logits = widen(as_tensor(input, like=target if is_tensor(target) else None))
    target = as_tensor(target, like=logits)
    axis = 1 if logits.ndim > 1 else 0
    if not logits.shape or logits.shape[axis] == 0:
        raise ShapeError(f"expected logits with an axis of classes, got shape {logits.shape}")
    classes = logits.shape[axis]
    along_classes = (classes, *[1] * (logits.ndim - axis - 1))

    if weight is not None:
        weight = as_tensor(weight, like=logits)
        if weight.shape != (classes,):
            raise ShapeError(f"expected a weight for each of {classes} classes, got {weight.shape}")
        weight = weight.reshape(along_classes)

    shifted = below_zero(logits, axis)
    log_total = shifted.exp().sum(axis, keepdims=True).log()

    def loss_under(shares: Tensor) -> Tensor:
        """For each class's share in the target. One of 0 counts for nothing, even against -inf."""
        shares = shares if weight is None else shares * weight
        surprise = where((shares == 0) & (shifted == -math.inf), 0, log_total - shifted)
        return (shares * surprise).sum(axis, keepdims=True)

    count = None
    if target.is_floating and target.shape == logits.shape:
        counted, losses = ones((), "bool", logits.device), loss_under(target)
    else:
        labels = _checked_labels(target, logits, axis, ignore_index)
        counted = labels != ignore_index
        chosen = labels == arange(classes, device=logits.device).reshape(along_classes)
        losses = log_total - where(chosen, shifted, 0).sum(axis, keepdims=True)
        mass = counted
        if weight is not None:
            mass = where(chosen & counted, weight, 0).sum(axis, keepdims=True)
            losses = losses * mass
        count = mass.sum()
    if label_smoothing:
        even = loss_under(full((), 1 / classes, logits.dtype, logits.device))
        losses = losses * (1 - label_smoothing) + even * label_smoothing
    losses = where(counted, losses, 0)
    return losses.squeeze(axis) if reduction == "none" else _reduce(losses, reduction, count)


def _checked_labels(target: Tensor, logits: Tensor, axis: int, ignore_index: int) -> Tensor:
    """The labels as int64, with an axis of size 1 where the logits have their classes."""
    classes = logits.shape[axis]
    expected = logits.shape[:axis] + logits.shape[axis + 1 :]
    if target.shape != expected:
        raise ShapeError(
            f"for logits of shape {logits.shape}, with classes on axis {axis}, expected labels of "
            f"shape {expected} or probabilities of the logits' shape; got {target.shape}"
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


def _reduce(losses: Tensor, reduction: Reduction, count: Tensor | None = None) -> Tensor:
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / where(count == 0, 1, count)
    if reduction == "sum":
        return losses.sum()
    if reduction == "none":
        return losses
    raise ArgumentError(f'expected the reduction "mean", "sum" or "none", got {reduction!r}')
