"""`LossScale`: keeps float16 gradients within their range."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from nnkit.autograd.gradients import Gradients
from nnkit.autograd.tensor import Tensor
from nnkit.core.conversion import widen
from nnkit.core.dispatch import check
from nnkit.core.modes import no_grad
from nnkit.core.promotion import TensorLike, as_tensor
from nnkit.errors import ArgumentError, NonFiniteError
from nnkit.fields.stateful import Stateful
from nnkit.fields.tensors import Buffer
from nnkit.functional.arguments import require_counts
from nnkit.graph.dtypes import FLOAT32, INT64
from nnkit.interrupts import atomic
from nnkit.ops.logic import isfinite, where
from nnkit.ops.row_sparse import RowSparseGradient
from nnkit.optim.optimizer import Optimizer

LEAST, MOST = 2.0**-8, 2.0**32


class LossScale(Stateful):
    """A factor on the loss. It halves when a gradient overflows, which skips that step, and
    doubles after `interval` steps in a row without one. It is a tree, and it compiles."""

    def __init__(self, initial: float = 2.0**16, interval: int = 2000) -> None:
        require_counts(interval=interval)
        if not LEAST <= initial <= MOST:
            raise ArgumentError(f"expected a scale from {LEAST} to {MOST:.0f}, got {initial!r}")
        self.interval = interval
        self.value = Buffer.of(initial, FLOAT32, full_precision=True)
        self.streak = Buffer.of(0, INT64)

    def backward(self, loss: Tensor) -> Gradients:
        """The gradients of `loss` itself, in float32 or wider, by way of the scaled loss."""
        scale = self.value.to(loss.device)
        return scaled((widen(loss) * scale).backward(), 1 / scale)

    @atomic()
    @no_grad()
    def step(self, optimizer: Optimizer | Sequence[Optimizer], grads: Gradients) -> None:
        """Steps each optimizer, or has all of them skip, and adjusts the scale.

        Raises `NonFiniteError` if the least scale fails too, unless the optimizers are set to skip.
        """
        optimizers = [optimizer] if isinstance(optimizer, Optimizer) else optimizer
        values = [
            x.values if isinstance(x, RowSparseGradient) else x for _, x in grads.stored_items()
        ]
        finite = reduce(operator.and_, [isfinite(x).all().to(self.value.device) for x in values])
        if any(each.on_nonfinite == "raise" for each in optimizers):
            check(finite | (self.value > LEAST), _beyond_scaling)
        if len(optimizers) > 1:
            grads = scaled(grads, where(finite, 1.0, math.nan))
        for each in optimizers:
            each.step(grads, skip_nonfinite=True)
        streak = where(finite, self.streak + 1, 0)
        is_due = streak >= self.interval
        self.value.assign((self.value * where(finite, where(is_due, 2, 1), 0.5)).clip(LEAST, MOST))
        self.streak.assign(where(is_due, 0, streak))


def _beyond_scaling() -> NonFiniteError:
    return NonFiniteError(
        f"the gradients hold NaN or infinity even with a loss scale of {LEAST}, so no weight was "
        "changed; check the data, or use bfloat16 if the activations overflow float16"
    )


@no_grad()
def scaled(grads: Gradients, factor: TensorLike, zero_wins: bool = False) -> Gradients:
    """`grads * factor`, computed in float32 or wider. With `zero_wins`, 0 times NaN is 0."""

    def times(values: Tensor) -> Tensor:
        wide = widen(values)
        by = as_tensor(factor).to(wide.dtype, wide.device)
        return where(by == 0, 0, wide * by) if zero_wins else wide * by

    return Gradients.of_checked(
        (
            tensor,
            x._replace(values=times(x.values)) if isinstance(x, RowSparseGradient) else times(x),
        )
        for tensor, x in grads.stored_items()
    )
