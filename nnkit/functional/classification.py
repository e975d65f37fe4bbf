"""Losses over an axis of classes. They are computed, and returned, in float32 or wider."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec

from numpy.typing import NDArray

from nnkit.autograd.tensor import Tensor
from nnkit.core.composite import composite
from nnkit.core.conversion import cast, widen
from nnkit.core.dispatch import check, custom_vjp
from nnkit.core.modes import modes
from nnkit.core.promotion import TensorLike, as_tensor, is_tensor
from nnkit.core.tape import TapeNode
from nnkit.errors import DTypeError, OutOfRangeError, ShapeError
from nnkit.functional.activations import below_zero, log_softmax
from nnkit.functional.arguments import require_probability
from nnkit.functional.losses import Reduction, reduce_losses, weighted
from nnkit.graph.dtypes import INT64
from nnkit.ops.creation import arange, full
from nnkit.ops.gathering import take_checked
from nnkit.ops.logic import where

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

    def labelled(self, ignore_index: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The labels, a mask of each one's class, whether it counts, and with what weight."""
        labels = _checked_labels(self.target, self.scores, self.axis, ignore_index)
        counted = mass = labels != ignore_index
        chosen = labels == self.along(arange(self.count, device=labels.device))
        if self.weight is not None:
            mass = self.total(where(chosen & counted, self.weight, 0))
        return labels, chosen, counted, mass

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


@composite
def _mass(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    labels = cast(target, INT64)
    counted = labels != ignore_index
    if weight is None:
        return counted.sum()
    return where(counted, widen(weight.detach())[where(counted, labels, 0)], 0).sum()


@_counted
@composite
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
    labels, _, counted, mass = classes.labelled(ignore_index)
    picked = take_checked(classes.scores, where(counted, labels, 0), classes.axis)
    losses = weighted(where(counted, -picked, 0), None if weight is None else mass)
    return classes.reduce(losses, reduction, mass)


@_counted
@composite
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
    scores = classes.scores

    def loss_under(shares: Tensor, surprise: Tensor) -> Tensor:
        """For each class's share in the target, and its negative log-probability."""
        shares = shares if classes.weight is None else shares * classes.weight
        return classes.total(weighted(surprise, shares))

    counted = mass = None
    if classes.target.is_floating and classes.target.shape == scores.shape:
        surprise = -log_softmax(scores, classes.axis)
        losses = loss_under(classes.target, surprise)
    else:
        _, chosen, counted, mass = classes.labelled(ignore_index)
        shifted = where(counted, below_zero(scores, classes.axis), 0)
        # Picking by comparison, unlike by index, fuses with the work on the whole row.
        own = classes.total(where(chosen, shifted, 0))
        others = classes.total(where(chosen, 0, shifted.exp()))
        losses = weighted(_surprise(own, others), None if weight is None else mass)
        if label_smoothing:
            surprise = (others + own.exp()).log() - shifted
    if label_smoothing:
        even = loss_under(full((), 1 / classes.count, scores.dtype, scores.device), surprise)
        losses = losses * (1 - label_smoothing) + even * label_smoothing
    return classes.reduce(losses if counted is None else where(counted, losses, 0), reduction, mass)


def _surprise(own: Tensor, others: Tensor) -> Tensor:
    """`log(exp(own) + others) - own`, for the label's shifted logit and the others' exponentials.

    Neither it nor its gradient subtracts a probability from 1, so both keep their digits near 0.
    """

    def forward(own: Tensor, others: Tensor) -> Tensor:
        return (own.expm1() + others).log1p() - own

    def vjp(node: TapeNode, g: Tensor, wanted: Sequence[int]) -> list[Tensor]:
        own, others = node.all_operands()
        share = g / (own.exp() + others)
        return [-share * others, share]

    return custom_vjp(
        "surprise", forward, vjp, [own, others], forward(own.detach(), others.detach())
    )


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
        raise DTypeError(
            f"expected integer labels, got {target.dtype}; for class numbers, use "
            f'.astype("int64"); probabilities need the shape of the logits, {logits.shape}'
        )

    def failure(values: NDArray[Any]) -> OutOfRangeError:
        wrong = values[((values < 0) | (values >= classes)) & (values != ignore_index)]
        return OutOfRangeError(
            f"label {wrong[0]} is out of range for {classes} classes; "
            f"labels must be from 0 to {classes - 1}, or the ignore_index {ignore_index}"
        )

    labels = cast(target, INT64)
    check((((labels >= 0) & (labels < classes)) | (labels == ignore_index)).all(), failure, labels)
    return labels.expand_dims(axis)
