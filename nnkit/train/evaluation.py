"""The means of metrics over a data set."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from nnkit.autograd.modes import no_grad
from nnkit.autograd.operands import TensorLike, as_floating, as_tensor
from nnkit.autograd.tensor import Tensor
from nnkit.errors import DTypeError, ShapeError
from nnkit.jit.compiled import Compiled
from nnkit.train.batches import Batches
from nnkit.train.world import world
from nnkit.visitors.members import Tree
from nnkit.visitors.training import eval_mode

Metrics: TypeAlias = Mapping[str, Callable[..., TensorLike]]


def evaluate(
    model: Tree, batches: Batches, metrics: Metrics, compile: bool = True
) -> dict[str, float]:
    """The mean of each `metric(model, *batch)` over all samples, on all ranks, in eval mode.

    A metric returns its mean for the batch, or values to take the mean of.
    """
    return Evaluation(model, batches, metrics, compile)()


class Evaluation:
    """Compiled, metrics that call the model alike share one forward pass."""

    def __init__(self, model: Tree, batches: Batches, metrics: Metrics, compile: bool) -> None:
        require_batches(batches)
        if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
            raise DTypeError(
                f'expected metrics such as {{"accuracy": nn.train.accuracy}}, got {metrics!r:.80}'
            )
        functions = tuple(metrics.values())

        def measure(*batch: Any) -> list[Tensor]:
            return [as_floating(x(model, *batch)).to("float64").mean() for x in functions]

        self._model, self._batches, self._names = model, batches, list(metrics)
        self._measure = Compiled(measure) if compile else measure

    def __call__(self) -> dict[str, float]:
        totals = np.zeros(len(self._names) + 1)
        with eval_mode(self._model), no_grad():
            for batch in self._batches.whole():
                means = [*map(float, self._measure(*batch)), 1]
                if samples := int(self._batches.samples):
                    totals += np.multiply(means, samples)
        if self._batches._ranks > 1:
            totals = world().sum(totals, "an evaluation")
        return dict(zip(self._names, (totals[:-1] / totals[-1]).tolist(), strict=True))


def require_batches(batches: object) -> None:
    if not isinstance(batches, Batches):
        raise DTypeError(
            f"expected nn.train.Batches(*arrays, batch_size=...), got {type(batches).__name__}"
        )


def accuracy(model: Any, *batch: Any) -> Tensor:
    """A metric for batches of inputs and then labels. The classes lie on axis 1 of the scores."""
    scores = model(*batch[:-1])
    guesses, labels = scores.argmax(axis=1), as_tensor(batch[-1], like=scores)
    if guesses.shape != labels.shape or scores.shape[1] < 2:
        raise ShapeError(
            "expected scores (batch, classes, ...) for two or more classes, and labels "
            f"(batch, ...); got {scores.shape} and {labels.shape}"
        )
    hits: Tensor = guesses == labels
    return hits
