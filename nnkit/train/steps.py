"""One update of `fit`: from one batch, or from the gradients of several batches and ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from nnkit.autograd.gradients import Gradients
from nnkit.autograd.tensor import Tensor
from nnkit.core.promotion import TensorLike
from nnkit.errors import DTypeError
from nnkit.fields.tensors import Parameter
from nnkit.ops.creation import tensor
from nnkit.optim.optimizer import Optimizer
from nnkit.train.means import Mean, Report, combined, needs_pooling, packed, pool
from nnkit.train.parallel import average_gradients
from nnkit.train.savepoints import Savepoint, items_of
from nnkit.train.scaling import LossScale, scaled
from nnkit.train.sources import Batch
from nnkit.train.world import world
from nnkit.visitors.ema import EMA
from nnkit.visitors.members import Tree

Loss: TypeAlias = Callable[..., Tensor | tuple[Tensor, TensorLike]]
Wrapper: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def loss_of(loss: Loss, model: Tree, batch: Batch, pooled: Tensor | None = None) -> Mean:
    mean = Mean(loss, (model, *batch), pooled)
    if not isinstance(mean.value, Tensor):
        raise DTypeError(
            f"expected loss(model, *batch) to return a tensor, got {type(mean.value).__name__}"
        )
    return mean


class Steps:
    """`samples` counts the latest batch's items, and `state` all that the loss may change.

    `wrap` compiles a function, or does not.
    """

    def __init__(
        self,
        model: Tree,
        optimizers: Sequence[Optimizer],
        loss: Loss,
        ema: EMA[Any] | None,
        scale: LossScale | None,
        samples: Tensor,
        state: Tree,
        wrap: Wrapper,
    ) -> None:
        # Closures, since a compiled function guards what those hold.
        def gradients(value: Tensor) -> Gradients:
            return value.backward() if scale is None else scale.backward(value)

        def update(grads: Gradients) -> None:
            if scale is None:
                for optimizer in optimizers:
                    optimizer.step(grads)
            else:
                scale.step(optimizers, grads)
            if ema is not None:
                ema.update()

        def single(*batch: Any) -> Tensor:
            mean = loss_of(loss, model, batch)
            update(gradients(mean.value))
            counts = [n for _, n in mean.inner] if mean.count is None else [mean.count]
            return packed([mean.value, sum(counts) if counts else samples], mean.value.device)

        def look(*batch: Any) -> Tensor:
            return loss_of(loss, model, batch).report()

        def gather(
            total: Gradients, pooled: Tensor | None, *batch: Any
        ) -> tuple[Tensor, Gradients]:
            mean = loss_of(loss, model, batch, pooled)
            weight = mean.weight(samples) if pooled is None else samples
            # A mean that the user takes may be one of nothing.
            may_be_nan = mean.count is not None and not mean.inner
            return mean.report(), total + scaled(gradients(mean.value), weight, may_be_nan)

        def finish(total: Gradients, factor: Tensor) -> None:
            update(average_gradients(scaled(total, factor), model, 1))

        self._samples, self._is_pooling = samples, False
        self._changing = [x for x in items_of([state, samples]) if not isinstance(x, Parameter)]
        self._single, self._look = wrap(single), wrap(look)
        self._gather, self._finish = wrap(gather), wrap(finish)

    def on_one(self, batch: Batch) -> list[float]:
        """The loss, and its count."""
        numbers: list[float] = self._single(*batch).tolist()
        return numbers

    def on_several(self, batches: Iterable[Batch]) -> tuple[float, float]:
        """A loss that needs pooling takes a forward pass over all batches before any gradient."""
        batches, pooled = _Replay(batches, self._changing), None
        if not self._is_pooling:
            total, reports = self._gathered(batches)
            self._is_pooling = needs_pooling(reports, if_uneven=True)
        if self._is_pooling:
            reports = _of_all_ranks([self._report(self._look(*batch)) for batch in batches])
            self._is_pooling = needs_pooling(reports, if_uneven=True)
            pooled = partial(pool, reports) if self._is_pooling else None
            total, reports = self._gathered(batches, pooled)
        value, weight = combined(reports, pooled is not None, empty=0.0)
        self._finish(total, Tensor.wrap(np.array(world().size / (weight or 1))))
        labels = sum(sum(x.counts) for x in reports)
        is_derived = any(x.counted is None and x.counts for x in reports)
        return value, labels if is_derived else weight

    def _gathered(
        self, batches: Iterable[Batch], pooled: Callable[[int], Any] | None = None
    ) -> tuple[Gradients, list[Report]]:
        total, reports = Gradients(), []
        for batch in batches:
            means = pooled and tensor(pooled(int(self._samples)), "float64")
            numbers, total = self._gather(total, means, *batch)
            reports.append(self._report(numbers))
        return total, _of_all_ranks(reports)

    def _report(self, numbers: Tensor) -> Report:
        return Report.of(numbers, int(self._samples))


def _of_all_ranks(reports: list[Report]) -> list[Report]:
    return [x for x in chain(*world().gather(reports, "the loss")) if x.samples]


class _Replay:
    """Batches that can be gone through again, each with the state that it met the first time."""

    def __init__(self, batches: Iterable[Batch], items: list[Any]) -> None:
        self._unread, self._items = iter(batches), items
        self._read: list[tuple[Batch, Savepoint]] = []

    def __iter__(self) -> Iterator[Batch]:
        for batch, savepoint in self._read:
            savepoint.restore()
            yield batch
        for batch in self._unread:
            self._read.append((batch, Savepoint(self._items)))
            yield batch
