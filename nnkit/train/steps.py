"""One update of `fit`: from one batch, or from the gradients of several."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnkit.autograd.gradients import Gradients
from nnkit.autograd.ops.arithmetic import maximum
from nnkit.autograd.tensor import Tensor
from nnkit.errors import DTypeError
from nnkit.graph.primitives import Array
from nnkit.optim.optimizer import Optimizer
from nnkit.train.parallel import average_gradients
from nnkit.train.scaling import LossScale, scaled
from nnkit.train.sources import Batch
from nnkit.visitors.ema import EMA
from nnkit.visitors.members import Tree

Loss: TypeAlias = Callable[..., Tensor]
Wrapper: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


class Steps:
    """`samples` holds the weight of the latest batch. `wrap` compiles a function, or does not."""

    def __init__(
        self,
        model: Tree,
        optimizers: Sequence[Optimizer],
        loss: Loss,
        ema: EMA[Any] | None,
        scale: LossScale | None,
        samples: Tensor,
        wrap: Wrapper,
    ) -> None:
        # Closures, since a compiled function guards what those hold.
        def differentiate(batch: Batch) -> tuple[Tensor, Gradients]:
            value = loss(model, *batch)
            if not isinstance(value, Tensor):
                raise DTypeError(
                    f"expected loss(model, *batch) to return a tensor, got {type(value).__name__}"
                )
            return value.detach(), value.backward() if scale is None else scale.backward(value)

        def update(grads: Gradients, weight: Tensor | Array) -> None:
            grads = average_gradients(grads, model, weight)
            if scale is None:
                for optimizer in optimizers:
                    optimizer.step(grads)
            else:
                scale.step(optimizers, grads)
            if ema is not None:
                ema.update()

        def single(*batch: Any) -> Tensor:
            value, grads = differentiate(batch)
            update(grads, samples)
            return value

        def gather(total: Gradients, *batch: Any) -> tuple[Tensor, Gradients]:
            value, grads = differentiate(batch)
            return value, total + scaled(grads, samples)

        def finish(total: Gradients, weight: Array) -> None:
            update(scaled(total, 1 / maximum(weight, 1).to("float64")), weight)

        self._samples = samples
        self._single, self._gather, self._finish = wrap(single), wrap(gather), wrap(finish)

    def on_one(self, batch: Batch) -> tuple[float, int]:
        """The sum of the samples' losses, and their number."""
        samples = self._samples._data.item()
        return self._single(*batch).item() * samples, samples

    def on_several(self, batches: Iterable[Batch]) -> tuple[float, int]:
        total, losses, samples = Gradients(), 0.0, 0
        for batch in batches:
            value, total = self._gather(total, *batch)
            losses += value.item() * int(self._samples)
            samples += int(self._samples)
        self._finish(total, np.array(samples))
        return losses, samples
